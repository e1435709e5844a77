"""GPT-NeoX's checkpoints, read in place. See docs/neox-checkpoints.md."""
