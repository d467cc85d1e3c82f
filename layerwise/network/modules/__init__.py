"""Runs a caller's ``torch.nn.Module`` on our tensors, and finds out how it behaves."""
