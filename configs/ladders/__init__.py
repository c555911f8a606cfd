"""Series of model sizes."""
