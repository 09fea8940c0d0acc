"""Scores a model: its validation loss, its samples, and the tasks of lm-evaluation-harness."""
