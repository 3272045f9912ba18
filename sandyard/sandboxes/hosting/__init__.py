"""Runs a sandbox on a server for a `remote` client, and passes the client's calls to its guest."""
