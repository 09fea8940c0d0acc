"""Finds the user's files and reads documents from them."""
