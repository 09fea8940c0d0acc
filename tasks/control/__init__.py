"""What one process needs to hold a run: its checks, claim, heartbeat and stop policy."""
