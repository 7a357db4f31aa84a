"""Placement decisions. No I/O and no clock, so every check-and-book is atomic."""
