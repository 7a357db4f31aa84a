"""Moves pods that have opted in, with room for each replacement reserved first."""
