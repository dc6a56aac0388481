"""A step of a PyTorch module on fake tensors, which need no memory and no GPU."""
