"""Tensor maths, and the kernels that make it fast. Import from the modules."""
