"""Tokens in the store, and the order in which a run trains on them."""
