"""Paths, atomic writes, and the rule for commands that write files."""
