"""What a run's software comes from: a container's image, or an environment on the host."""
