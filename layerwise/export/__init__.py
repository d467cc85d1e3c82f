"""Exports a model to run without layerwise: as a torch module, in ONNX, or as safetensors."""
