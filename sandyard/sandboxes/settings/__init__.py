"""`Config` and its tables, the kinds of value that they take, and where they are read from."""
