"""Tokenizing text files into token files."""
