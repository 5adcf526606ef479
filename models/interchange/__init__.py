"""Other frameworks' networks, in and out. Each module loads its framework only when it is imported."""
