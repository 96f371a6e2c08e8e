"""Steer and read quantized language models inside llama.cpp's forward pass."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on use, so that nothing waits for llama.cpp or PyTorch in vain.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
