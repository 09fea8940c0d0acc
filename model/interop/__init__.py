"""Other people's formats: Hugging Face models, and the checkpoints of other trainers."""
