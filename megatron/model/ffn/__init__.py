"""Feed-forward layers: the branch of a block that transforms each token by itself."""
