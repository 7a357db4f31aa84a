"""The writes that carry out the engine's decisions."""
