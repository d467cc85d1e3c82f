"""Stores, tiles, gradients and the product that ties them together."""
