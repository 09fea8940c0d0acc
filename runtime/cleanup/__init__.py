"""Frees the storage of a run or a sweep.

`files` decides which files may go. `pruning` and `deleting` are the two commands, and `removal` is what both are
built from.
"""
