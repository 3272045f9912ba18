"""The operator's page, and the Prometheus metrics."""
