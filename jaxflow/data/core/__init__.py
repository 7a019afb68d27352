"""What every kind of operator shares: specs, masks, positions, keys and users' functions."""
