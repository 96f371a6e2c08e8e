"""The one generation loop, its jobs, and sampling."""
