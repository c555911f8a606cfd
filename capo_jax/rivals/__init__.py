"""CAPO's rivals: label-level models of disagreement, and their explainers. docs/reference/rivals.md describes them."""
