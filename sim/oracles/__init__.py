"""Independent simulators. They share the IR and its passes with the engine, and nothing else."""
