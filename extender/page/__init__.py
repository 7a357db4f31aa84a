"""The web page, and the routes that the commands read."""
