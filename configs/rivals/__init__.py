"""The runs behind docs/rivals.md."""
