"""Callbacks: the work that a run does around its steps."""
