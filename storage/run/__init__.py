"""A run as it is kept in the store: its ledger, checkpoints, metrics and heartbeats.

The ledger is a sequence of numbered entries, and the newest one holds the run's whole state. Start with ledger.py,
and see layout.py for the names of the files.
"""
