"""Layers, losses and noise. Nothing here knows of training."""
