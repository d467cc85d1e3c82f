"""Reads the pickles that theanets wrote, without theanets and without running anything."""
