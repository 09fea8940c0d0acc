"""Loads, trains and stores tokenizers."""
