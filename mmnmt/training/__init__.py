"""The training step, its batches, losses and optimizer, without fairseq."""
