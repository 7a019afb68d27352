"""Operators whose length depends on values, and which must therefore run in order."""
