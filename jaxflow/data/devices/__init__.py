"""How a `MultiDeviceIterator` deals elements out, and where each shard stands."""
