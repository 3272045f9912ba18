"""Runs the MCP server over streamable HTTP, with a sandbox for each session."""
