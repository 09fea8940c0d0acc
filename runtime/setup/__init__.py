"""Turns a config file or a run's URL into a checked config, before the run is claimed.

Start with target.py, which works out the config, and checks.py, which refuses what cannot train. planning.py lays a
config out in steps, and amendments.py applies a changed one to a run that has trained.
"""
