"""Config keys, their checks, the axes of sweeps, and registered functions."""
