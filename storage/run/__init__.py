"""A run in the store: its ledger, checkpoints, metrics and heartbeats."""
