"""One adapter for each torch library of spiking neurons. Each is imported only if a model uses that library."""
