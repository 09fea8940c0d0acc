"""Which rows each step trains on, as a pure function of the step.

These records are a part of every ledger entry, so they sit below both the ledger and the code that reads the rows.
Start reading at segments.py.
"""
