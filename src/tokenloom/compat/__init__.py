"""Stand-ins for five inference scripts, one module each. docs/compat.md describes them."""

from tokenloom.compat._tokenizer import AutoTokenizer

__all__ = ["AutoTokenizer"]
