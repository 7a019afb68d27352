"""Operators and helpers that several verbs are built from."""
