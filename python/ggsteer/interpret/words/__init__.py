"""Concepts as directions between words."""
