"""Holds the parts of `sandyard report`, which imports them only when it runs.

`reading` parses a results file, `summary` counts its lines, and `text` and `page` present the figures.
"""
