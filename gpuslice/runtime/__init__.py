"""How the programs start, serve, and read their options and files."""
