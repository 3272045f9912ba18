"""Implements `sandyard serve`, which offers sandboxes over HTTP. Nothing in this package is public."""
