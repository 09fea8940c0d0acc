"""One process's hold on a run: its claim, its stop policy, what it does next, and recovery."""
