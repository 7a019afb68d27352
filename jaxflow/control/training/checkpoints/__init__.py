"""A folder of checkpoints, each a carry and a manifest. docs/formats.md defines the format."""
