"""Copies of a model that need no layerwise: as a torch module, in ONNX, or as safetensors."""
