"""What a person watches: status, health, goodput, cost, progress, alerts, loggers and the report.

A session publishes the events in events.py. All else is worked out from the store, so that any machine can show it.
"""
