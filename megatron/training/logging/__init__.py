"""Where metrics go: the console, `log_dir` and the trackers."""
