"""Isolation: sandboxes, their providers and the guest. Nothing here imports LangChain."""
