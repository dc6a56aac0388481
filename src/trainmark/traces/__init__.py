"""Traces of PyTorch's profiler, of any size: what the device did, and what it waited for."""
