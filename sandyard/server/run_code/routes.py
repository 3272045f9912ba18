"""Serves SandboxFusion's `/run_code`."""

from fastapi import APIRouter

router = APIRouter(tags=["run_code"])
