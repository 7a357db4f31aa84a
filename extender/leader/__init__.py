"""The Lease, and what a replica does while it holds it."""
