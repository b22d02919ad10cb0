"""Incremental decoding, search and forced scoring, on any device."""
