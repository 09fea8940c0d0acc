"""A Llama-family network, its loss, and generation."""
