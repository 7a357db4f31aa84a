"""Stand-ins for GPUs, placed beneath the vendors' own libraries."""
