"""Runs and sweeps to start from."""
