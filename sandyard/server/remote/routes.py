"""The routes that the `remote` provider uses."""

from fastapi import APIRouter

router = APIRouter(tags=["remote"])
