"""The transformers back end: any causal family, run by its own code in transformers with its own kind of cache."""
