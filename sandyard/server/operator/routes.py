"""The routes of the operator's page and of the metrics."""

from fastapi import APIRouter

router = APIRouter(tags=["operator"])
