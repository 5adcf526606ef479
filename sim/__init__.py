"""Runs a network on this machine, and compares one backend with another."""
