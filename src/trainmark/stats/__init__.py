"""Intervals, tests and rounding, on plain numbers."""
