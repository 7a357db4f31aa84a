"""What the extender, the node agent and the command line share."""
