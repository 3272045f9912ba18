"""Serves the MCP server over streamable HTTP."""

from fastapi import APIRouter

router = APIRouter(tags=["MCP"])
