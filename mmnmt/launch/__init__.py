"""Launching training: recipes, SLURM job scripts and rank assignment. This package never imports fairseq."""
