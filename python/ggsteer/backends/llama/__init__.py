"""A GGUF model in llama.cpp, with the tap that steers and reads it."""
