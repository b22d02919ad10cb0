"""Templates, figures and tables that the translation and sentence embedding reports share."""
