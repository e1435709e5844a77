"""Generation, scoring and the lm-eval adapter."""
