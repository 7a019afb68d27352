"""A file for each verb: its checks, its stage in a handle, and its indexed and stream forms."""
