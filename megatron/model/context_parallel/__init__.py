"""Context parallelism: the tokens of one row, split over several ranks."""
