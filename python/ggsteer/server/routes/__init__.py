"""The routes, by subject. Each module has a function `router`."""
