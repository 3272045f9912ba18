"""The routes of E2B's control plane for building templates."""

from fastapi import APIRouter

router = APIRouter(tags=["E2B: templates"])
