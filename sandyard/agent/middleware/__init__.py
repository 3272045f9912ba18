"""What stands between the model and its tools: approvals, limits, paths, the prompt and delegation."""
