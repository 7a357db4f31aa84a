"""Reads and checks what a pod asks for."""
