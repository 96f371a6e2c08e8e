"""Steering for programs that cannot load a vector: as a LoRA adapter, or baked into a copy of the model."""
