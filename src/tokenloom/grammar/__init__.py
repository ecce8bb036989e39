"""Constrained decoding: JSON schemas, regexes and GBNF become grammars, and llguidance turns those into masks."""
