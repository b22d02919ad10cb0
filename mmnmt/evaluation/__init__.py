"""Test sets, metrics, significance tests, typed results and the HTML report of `mmnmt evaluate`."""
