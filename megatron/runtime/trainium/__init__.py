"""AWS Trainium's hardware and environment variables, with Python's standard library alone."""
