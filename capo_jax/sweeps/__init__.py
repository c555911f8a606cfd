"""Running cells and sweeps, here or on a cluster."""
