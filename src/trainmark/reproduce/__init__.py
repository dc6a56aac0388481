"""`trainmark reproduce`: someone's results folder, run again here and compared."""
