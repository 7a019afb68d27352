"""Data that stays on the host: files, Python objects and untraced functions."""
