"""Code that both the ranks and a host's agent use. It imports only the standard library."""
