"""`trainmark bench`: is my change to a training script faster, and does it compute the same?"""
