"""Three ways to see what an annotator's model has learnt. docs/guides/inspect.md describes them."""
