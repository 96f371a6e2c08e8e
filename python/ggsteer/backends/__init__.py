"""One interface to a model, and under it llama.cpp and PyTorch."""
