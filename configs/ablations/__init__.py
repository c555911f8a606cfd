"""Sweeps over one part of CAPO."""
