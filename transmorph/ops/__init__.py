"""Performance-critical primitives: PyTorch reference implementations, and dispatch to the kernels of a device."""
