"""The KV cache: who holds which page and state. It has no tensors."""
