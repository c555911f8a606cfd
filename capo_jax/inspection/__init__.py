"""Three ways to see what an annotator's model has learnt. docs/inspect.md describes them."""
