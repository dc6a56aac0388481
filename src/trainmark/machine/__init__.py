"""What this host has, and how to ask it."""
