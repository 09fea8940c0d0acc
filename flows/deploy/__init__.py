"""Where flows run: Prefect's server, its client and its password, and the queue for a machine's devices."""
