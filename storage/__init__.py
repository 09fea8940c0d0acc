"""Stores, which are folders or buckets, and the runs and sweeps that are kept in them."""
