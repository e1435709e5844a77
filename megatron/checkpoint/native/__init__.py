"""deepy's own sharded checkpoint format. See docs/checkpoints.md."""
