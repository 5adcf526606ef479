"""Lava executes every module beside a custom Process, so `network.py` has this folder to itself."""
