"""Runs a network elsewhere."""
