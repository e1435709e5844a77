"""Hang detection, restarts, requeueing and alerts."""
