"""Operators with a length and random access. They know nothing of `Dataset`."""
