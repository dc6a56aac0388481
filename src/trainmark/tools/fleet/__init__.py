"""`trainmark fleet`: which nodes and GPUs are slow?"""
