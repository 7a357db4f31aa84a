"""Asks an autoscaler for nodes through placeholders."""
