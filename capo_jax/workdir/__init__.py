"""A work directory: its cells, and the tables that are derived from their steps."""
