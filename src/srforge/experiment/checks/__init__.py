"""Mistakes in a config and its data, found before anything is trained or written."""
