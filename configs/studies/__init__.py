"""The runs behind docs/findings/results.md."""
