"""The HTML report: history.py reads a run, and page.py lays runs out."""
