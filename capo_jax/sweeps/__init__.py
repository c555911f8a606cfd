"""Running a sweep: the worker, what it records of each cell, and the tables that it publishes."""
