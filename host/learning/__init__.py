"""Training by gradients, and evolving for a target."""
