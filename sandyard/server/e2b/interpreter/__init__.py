"""Serves the protocol of the `e2b-code-interpreter` SDK from Python sessions."""
