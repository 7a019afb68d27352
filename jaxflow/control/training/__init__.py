"""`run`, and its checkpoints, metrics and progress bar."""
