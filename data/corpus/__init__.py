"""Finds the user's files and reads documents from them.

A source's path is listed (listing.py), each file is given a way of reading or is skipped (selection.py), and the
result is stored with the hash of each file (inventory.py). `read_file` (reading.py) then yields a file's documents.
A stored run must always read the same documents, so the rules for all of this have versions (rules.py).
"""
