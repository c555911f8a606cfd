"""The work directory: stages, cells and the tables of results."""
