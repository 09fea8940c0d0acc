"""Writes a checkpoint in other programs' formats: a Hugging Face folder, or a GGUF file."""
