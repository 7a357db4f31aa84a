"""gpuslice simulate: a workload, replayed offline through the extender's own placement."""
