"""Runs one program for each request, in a fresh sandbox."""
