"""Drives the loop: writes files, draws bars and owns signals."""
