"""`trainmark why`: why is my training slow, and what would help?"""
