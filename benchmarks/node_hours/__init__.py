"""What a pool costs under a load that rises and falls each day, offline."""
