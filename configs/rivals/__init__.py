"""The runs behind docs/reference/rivals.md."""
