"""A run as it is kept in the store: its ledger, checkpoints, metrics and heartbeats.

The ledger is a sequence of numbered entries, and the newest one holds the run's whole state. Start with ledger.py for
reading it, writer.py for appending to it, and layout.py for the names of the files.
"""
