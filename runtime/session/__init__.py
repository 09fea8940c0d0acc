"""What one process needs to move a run forward, from its claim to its release. Start reading at session.py."""
