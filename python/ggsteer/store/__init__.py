"""Where things are kept: the hub, the cache, the user's data folder, and models on disk."""
