"""Writes GPTQ folders."""
