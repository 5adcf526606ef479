"""What runs in Lava's own environment. It imports NumPy, SciPy and Lava, and never spikerig."""
