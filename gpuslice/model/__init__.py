"""Requests, allocations and inventories as plain values. No I/O, no clock."""
