"""deepy's own sharded checkpoint format. See docs/reference/checkpoints.md."""
