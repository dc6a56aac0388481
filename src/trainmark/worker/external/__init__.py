"""A training script of the user's own, timed through its data loader."""
