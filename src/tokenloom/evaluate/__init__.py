"""Measures of a model's quality: perplexity, distance from another model, and lm-evaluation-harness tasks."""

DEFAULT_WINDOW = 2048
