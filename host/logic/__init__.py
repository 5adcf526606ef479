"""Inference, decoding and learning with spiking logic."""
