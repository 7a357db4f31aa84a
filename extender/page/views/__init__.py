"""What one view of the web page shows."""
