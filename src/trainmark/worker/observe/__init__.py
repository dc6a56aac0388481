"""From what a profiler wrote to evidence. The readers are pure functions of a file."""
