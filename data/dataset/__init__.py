"""Tokens in the store, and the batches that are read from them.

Files are tokenized into pieces (tokenizing.py), which are temporary objects in the store. The pieces are packed into
streams of shards (packing.py), which a manifest lists. A part is one entry of the training mixture, and has a stream of
its own. continuation.py lays out which rows each step takes, and batches.py reads them.
"""
