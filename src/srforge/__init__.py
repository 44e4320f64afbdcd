"""Train and judge super-resolution and other dense-prediction models."""
