"""The template of the fork server: a warm Python from which `local` sandboxes are forked, each with its own guest.

Only a template imports this package.
"""
