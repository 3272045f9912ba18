"""The routes of E2B's code interpreter."""

from fastapi import APIRouter

router = APIRouter(tags=["E2B: interpreter"])
