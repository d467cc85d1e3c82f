"""``layerwise.Optimizer``, a drop-in replacement for ``torch.optim`` in the caller's own loop."""
