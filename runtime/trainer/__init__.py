"""The child process that trains, saves and evaluates, and its client. Start reading at protocol.py."""
