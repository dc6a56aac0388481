"""What runs inside a user's script. It needs Python 3.10 and the standard library alone."""
