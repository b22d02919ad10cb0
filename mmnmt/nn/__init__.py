"""The Transformer, its packed batch layout and its output layer, in plain torch with optional Triton kernels."""
