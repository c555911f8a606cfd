"""The named data sets whose files need a reader of their own."""
