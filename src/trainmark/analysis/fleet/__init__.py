"""Which nodes, GPUs and links of a cluster are slow."""
