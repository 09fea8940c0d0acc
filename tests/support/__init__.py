"""Servers, configs and fault injection for the tests."""
