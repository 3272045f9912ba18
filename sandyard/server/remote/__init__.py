"""Serves the `remote` provider."""
