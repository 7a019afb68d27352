"""The one protocol by which every kind of pipeline is read."""
