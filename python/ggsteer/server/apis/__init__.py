"""One module for each API that generates: what its requests hold, and the shape of its answers."""
