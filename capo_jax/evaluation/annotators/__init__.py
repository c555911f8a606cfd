"""Studies of the annotators themselves: `capo analyze` and `capo audit`."""
