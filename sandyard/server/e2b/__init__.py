"""Serves the protocol of E2B's SDKs: the control plane, the daemon in each sandbox (envd), and the interpreter."""
