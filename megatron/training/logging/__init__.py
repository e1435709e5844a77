"""Logging to the console, `log_dir` and the trackers."""
