"""What makes training fast on a CPU: convolutions with fewer products, and neurons fused over time."""
