"""Grades a task's program, called the candidate, in a way that it cannot read, change or skip."""
