"""Sparse autoencoders and their features."""
