"""The rival models of disagreement: label models, their ensembles, and explainers."""
