"""What a host's agent needs as well as its ranks. Importing it takes only the standard library."""
