"""The routes of envd's filesystem service."""

from fastapi import APIRouter

router = APIRouter(tags=["E2B: filesystem"])
