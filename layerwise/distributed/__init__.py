"""Data-parallel training under torchrun: the process group, and what its ranks exchange."""
