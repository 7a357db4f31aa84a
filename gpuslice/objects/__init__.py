"""Kubernetes' objects, names and amounts, as gpuslice decodes them."""
