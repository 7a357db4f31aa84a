"""Feeds the cluster's objects into the engine's state."""
