"""Others' training histories as records."""
