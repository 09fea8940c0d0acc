"""Turns a target into a checked config: `init_from`, amendments and trust."""
