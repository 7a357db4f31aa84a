"""The engine that decides where pods go and who makes room. It does no I/O."""
