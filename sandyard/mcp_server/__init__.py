"""The configured sandbox, served to any agent over the Model Context Protocol."""
