"""Benchmarks and their support modules. Run one with `python -m benchmarks.NAME --help`."""
