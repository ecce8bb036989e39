"""Ollama's models: where they lie, their manifests and parameters, and how their GGUF files differ from llama.cpp's."""

PREFIX = "ollama:"
