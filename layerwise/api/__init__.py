"""What stands behind the public models: their calls, their pickles and their description."""
