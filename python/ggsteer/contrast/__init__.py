"""Data sets, stimuli, and the methods that turn activations into a direction."""
