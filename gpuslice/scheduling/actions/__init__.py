"""The ways in which a pending workload can get room."""
