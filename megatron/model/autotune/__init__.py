"""Choosing kernels at start-up, by checking and timing the candidates."""
