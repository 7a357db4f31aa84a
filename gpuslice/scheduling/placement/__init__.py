"""Ranks the nodes and GPUs on which a request fits."""
