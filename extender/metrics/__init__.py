"""The extender's metrics."""
