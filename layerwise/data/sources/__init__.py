"""Reads rows from each form in which people keep data. Nothing here knows about a model."""
