"""Running sweeps on Slurm, Cloud TPU and W&B agents."""
