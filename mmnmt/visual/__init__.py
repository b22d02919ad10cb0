"""Extraction and storage of image features, for multimodal translation and visual pivoting (Huang et al. 2020)."""
