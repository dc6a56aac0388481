"""The plain values that all packages share. Standard library only."""
