"""Fleet files and traces."""
