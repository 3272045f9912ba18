"""The threads that serve file operations, and the operations that only a guest has: details and watching."""
