"""The routes of envd that upload and download files."""

from fastapi import APIRouter

router = APIRouter(tags=["E2B: files"])
