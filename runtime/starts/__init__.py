"""Starts a run from a checkpoint that it did not train.

`first_checkpoint` is the mechanism. `branches` and `imports` are the two sources that it takes a checkpoint from.
"""
