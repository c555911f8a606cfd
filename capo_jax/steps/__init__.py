"""The graph: what a step is, how it is named, where it is stored, and the executor that runs it."""
