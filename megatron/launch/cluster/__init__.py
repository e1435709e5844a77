"""The job's hosts, and the connections to their agents."""
