"""The child process that trains, saves and evaluates, and the client that drives it."""
