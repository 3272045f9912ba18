"""Loopback servers that the vendors' unpatched SDKs talk to. Each machine is a real `local` sandbox."""
