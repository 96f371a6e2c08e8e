"""A gradient through any GGUF: llama.cpp's own graph is recorded, and replayed in PyTorch."""
