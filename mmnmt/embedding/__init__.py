"""Multilingual sentence embeddings, fine-tuned on intent labels (Emu: Hirota et al. 2020)."""
