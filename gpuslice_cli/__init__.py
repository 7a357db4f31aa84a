"""The gpuslice command."""
