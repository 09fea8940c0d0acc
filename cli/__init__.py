"""Argument parsing and terminal output.

Each command is a function that calls its counterpart in `milepost.api` and prints the result. cyclopts makes its
options from the signature, and its help from the docstring. `main` lists the commands.
"""
