"""The checkpoint and export formats."""
