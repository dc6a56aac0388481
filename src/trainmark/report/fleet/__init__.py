"""What `trainmark fleet` prints and writes."""
