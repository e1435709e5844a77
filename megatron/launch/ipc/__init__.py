"""Messages, signals and output between the launcher, the agents and the ranks."""
