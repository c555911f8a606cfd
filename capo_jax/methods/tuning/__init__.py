"""The search for each method's settings, on dev."""
