"""The tools that the agent has besides those of deepagents."""
