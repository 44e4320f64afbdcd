"""Triton kernels. Each is imported and compiled on first use, and cached on disk."""
