"""Reads a checkpoint's files into a config and tensors with Transformers' names, whatever their format."""

from tokenloom.checkpoint.formats import read_checkpoint, read_config

__all__ = ["read_checkpoint", "read_config"]
