"""The network seam: its interface, the networks behind it, and generation."""
