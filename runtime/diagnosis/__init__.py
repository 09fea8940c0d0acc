"""What is behind `diagnose`: a run's worst steps, and the text, the cause and the remedies of one step."""
