"""Metrics, attribution, judges, annotator analyses and statistics. docs/reference/metrics.md defines them."""
