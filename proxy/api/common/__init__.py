"""The parts of a request that the protocols share, such as sampling fields and tools."""
