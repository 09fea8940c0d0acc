"""The HTML report: history.py reads a run, layers.py bins its layers, and page.py lays runs out."""
