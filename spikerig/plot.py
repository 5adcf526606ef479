"""Plots of recordings, mismatches and networks, for a notebook or a script. See `docs/notebooks.md`."""

from spikerig.host.reports.plots import graph, mismatch, raster, voltages

__all__ = ["graph", "mismatch", "raster", "voltages"]
