"""The command line, and starting and watching the ranks."""
