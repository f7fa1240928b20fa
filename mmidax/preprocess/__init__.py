"""Sampling, normalising, highly variable genes, PCA and batch shifts, in NumPy."""
