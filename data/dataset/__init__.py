"""Tokens in the store, and the batches that are read from them.

Files are tokenized into pieces (tokenizing.py), and the pieces are packed into streams of shards (packing.py), which a
manifest lists. continuation.py lays out which rows each step takes, and batches.py reads them.
"""
