"""What the engine knows of the cluster."""
