"""Probes: fitting them, scanning texts, and monitors."""
