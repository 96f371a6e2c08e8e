"""The bundled recipes and probes, and the way from a name or a --steer text to a rule."""
