"""Runs a chat template, which comes with a checkpoint and is not trusted."""
