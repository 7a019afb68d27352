"""Users' functions as programs: traced at every call, and compiled once for each distinct trace."""
