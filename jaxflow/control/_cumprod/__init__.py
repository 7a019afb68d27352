"""`cumprod`, and the parallel recurrence behind it."""
