"""GPUs, what a container takes of one, and the rule for what fits."""
