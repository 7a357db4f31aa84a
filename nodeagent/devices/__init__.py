"""Where GPUs are read from."""
