"""Corpus readers, language codes and sentence pair filters."""
