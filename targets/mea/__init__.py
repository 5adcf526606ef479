"""Multi-electrode array rigs."""
