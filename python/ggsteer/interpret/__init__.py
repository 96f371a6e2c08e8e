"""Looking inside a model: probes, lenses, SAE features and the geometry of words."""
