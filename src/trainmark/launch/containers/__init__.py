"""Choosing a container engine, and building its images."""
