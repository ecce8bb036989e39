"""Jobs, scheduling, the KV cache's bookkeeping and speculation. It deals in token ids, and holds no tensors."""
