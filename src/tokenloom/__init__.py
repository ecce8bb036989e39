"""Fast, reproducible language-model inference. These names are the whole public interface."""

from tokenloom.errors import ArgumentError, CheckpointError, GenerationError, OutOfMemoryError, TokenloomError
from tokenloom.loading import load, load_tokenizer
from tokenloom.model import Model
from tokenloom.options import Request
from tokenloom.results import Completion, ModelInfo, Piece, Timings, Token, Usage
from tokenloom.streams import AsyncStream, Stream
from tokenloom.tokenizer import Tokenizer

__all__ = [
    "ArgumentError",
    "AsyncStream",
    "CheckpointError",
    "Completion",
    "GenerationError",
    "Model",
    "ModelInfo",
    "OutOfMemoryError",
    "Piece",
    "Request",
    "Stream",
    "Timings",
    "Token",
    "Tokenizer",
    "TokenloomError",
    "Usage",
    "load",
    "load_tokenizer",
]
