"""From text, in the files that it comes in, to token files."""
