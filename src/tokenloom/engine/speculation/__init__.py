"""Speculative decoding: drafters, and the choice of how many drafts a step checks."""
