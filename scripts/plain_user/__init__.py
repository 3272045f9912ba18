"""The parts of `as_plain_user.py`."""
