"""The extension that makes a Python session behave as E2B's interpreter does.

It runs in the sandbox, on Python 3.8's standard library.
"""
