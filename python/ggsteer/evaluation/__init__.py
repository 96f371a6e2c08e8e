"""Judges, the quantization benchmark and its reports."""
