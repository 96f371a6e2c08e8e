"""An OpenAI-compatible server on the one generation loop, and its page."""
