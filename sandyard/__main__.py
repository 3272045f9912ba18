"""`python -m sandyard`."""

from sandyard.cli import main

main()
