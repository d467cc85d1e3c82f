"""Layers, losses and noise, and the passes through them. Nothing here updates a weight."""
