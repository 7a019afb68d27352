"""String handles, and the record of a pipeline that they hold."""
