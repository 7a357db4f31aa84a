"""The logic of gpuslice report."""
