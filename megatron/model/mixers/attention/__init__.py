"""Softmax attention, and the kernels that run it."""
