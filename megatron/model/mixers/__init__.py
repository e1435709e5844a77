"""Token mixers: the branch of a block through which tokens see one another."""
