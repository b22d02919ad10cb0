"""Extension of a trained model with new languages or a new domain: dynamic vocabulary (Lakew et al. 2018)."""
