"""A training script of the user's own. trainmark.watcher is what runs inside it."""
