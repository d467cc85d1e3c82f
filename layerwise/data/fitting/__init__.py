"""Learns a ``Preprocessor``, and the widths that are "auto", from training data."""
