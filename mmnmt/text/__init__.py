"""Processing of raw text that needs no model: normalization, segmentation, protected spans and glossaries."""
