"""What crosses the wall of a sandbox that has no network of its own."""
