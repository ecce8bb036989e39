"""Writes GGUF files: a model in llama.cpp's layout first, and then that quantised."""
