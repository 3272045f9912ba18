"""Time Sandyard's backends beside plain `docker exec`. docs/performance.md has the method."""
