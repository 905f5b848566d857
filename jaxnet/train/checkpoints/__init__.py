"""Runs in files: the format, safe writing, and how `fit` knows its own run."""
