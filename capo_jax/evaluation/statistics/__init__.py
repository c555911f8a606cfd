"""Intervals, tests and trends."""
