"""CPU implementations of the primitives: Numba kernels and slab-wise convolutions."""
