"""Token files, label files, and the records and checksums that describe them."""
