"""Recurrent mixers, and the scan, convolution and norm that they share."""
