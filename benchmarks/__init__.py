"""Speed and memory, as ratios beside a peer. Run `make bench`."""
