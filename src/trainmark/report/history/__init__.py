"""What `trainmark history` prints and draws."""
