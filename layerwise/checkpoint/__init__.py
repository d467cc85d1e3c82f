"""Reads and writes model files and progress files."""
