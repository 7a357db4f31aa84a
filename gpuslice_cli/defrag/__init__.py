"""Plans the moves that empty GPUs and nodes, and has the extender make them."""
