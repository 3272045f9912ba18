"""The Python session: the host's calls, the program that serves them in the sandbox, and how a result is shown."""
