"""What runs on each host: the agent, its fork server and the workers."""
