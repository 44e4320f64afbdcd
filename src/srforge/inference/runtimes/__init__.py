"""What computes a tile: PyTorch in some precision, or OpenVINO."""
