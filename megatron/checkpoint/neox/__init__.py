"""GPT-NeoX's checkpoints, read in place. See docs/reference/gpt-neox.md."""
