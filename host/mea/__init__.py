"""Experiments on a culture."""
