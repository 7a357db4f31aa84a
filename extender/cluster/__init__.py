"""Keeps the core in step with the API server."""
