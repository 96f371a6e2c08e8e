"""llama.cpp and the tap, used nowhere else. It sees arrays and rules, never the names of vectors."""
