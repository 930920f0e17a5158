"""Model files, import of the reference implementation's weights, and ONNX export."""
