"""`trainmark reproduce`: do someone's results hold here?"""
