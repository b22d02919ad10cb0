"""Atomic writes, manifests, the disk cache and package resources."""
