"""The programs that run a task's Python code inside a sandbox. They use only the standard library of Python 3.8."""
