"""Typed, frozen options, and the one place where keywords are checked."""
