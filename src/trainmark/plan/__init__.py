"""What to run next, as pure functions of a study and its records."""
