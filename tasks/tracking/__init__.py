"""The events of a run, and their subscribers."""
