"""Sources of rows, their checks and their order."""
