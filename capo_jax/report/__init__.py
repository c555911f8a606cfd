"""The scaling report: what a sweep found, in figures, tables and one page."""
