"""One module for each file format: what its header says, and how its pixels are decoded."""
