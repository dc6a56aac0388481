"""What the tools that run a user's command share."""
