"""The binarized dataset, its preparation, and the sampling of training batches."""
