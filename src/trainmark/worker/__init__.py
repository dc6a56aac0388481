"""What runs in the container: one measuring loop, and a Workload for each kind of model."""
