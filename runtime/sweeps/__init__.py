"""Sweeps: many runs, called arms, that differ in a few settings.

definition.py makes the arms, driver.py trains them, and ranking.py compares them. ladder.py and scaling.py fit a
scaling law to a sweep over sizes and lengths.
"""
