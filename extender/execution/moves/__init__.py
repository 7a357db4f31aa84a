"""Carries out moves, for pending pods and for gpuslice defrag."""
