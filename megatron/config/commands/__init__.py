"""Settings of the commands other than `train`."""
