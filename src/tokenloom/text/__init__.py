"""Tokenizers, read from each kind of file, and the detokeniser."""
