"""The processes on each host: the agent, its fork server and the workers."""
