"""Builds templates from a client's steps, which run in a sandbox."""
