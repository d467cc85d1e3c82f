"""Applies a model without training it: predictions, scores and mean losses."""
