"""One step of training: accumulation, the update and its CUDA graph."""
