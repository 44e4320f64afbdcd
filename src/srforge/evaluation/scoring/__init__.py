"""Scoring folders of files, and models on datasets."""
