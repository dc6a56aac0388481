"""From what profilers and sensors say to evidence. A trace's reader is a pure function."""
