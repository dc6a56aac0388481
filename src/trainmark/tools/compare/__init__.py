"""`trainmark compare`: has anything become slower between two study folders?"""
