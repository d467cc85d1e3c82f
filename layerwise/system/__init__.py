"""The operating system: its memory, its limits, locks, forks and signals."""
