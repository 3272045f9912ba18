"""Keeps folders of the host in step with their copies in a sandbox that cannot bind them."""
