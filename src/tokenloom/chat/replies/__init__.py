"""Splits a reply into thinking, text and tool calls as it streams, and writes the grammars for those parts."""
