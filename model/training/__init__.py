"""One training step and the state that it changes.

Start with `Trainer.step` in trainer.py. It needs only a config, a batch and a step number, and knows nothing of stores
or checkpoints. The same state and batch must give the same bits, so nothing here may depend on how long the process
has been running.
"""
