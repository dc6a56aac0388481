"""`trainmark forecast`: fit, time and cost from a step on fake tensors."""
