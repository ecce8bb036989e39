"""Fast, reproducible language-model inference. These names and `compat` are the whole public interface."""

import importlib

TYPE_CHECKING = False  # as in typing, which is slow to import
if TYPE_CHECKING:
    from tokenloom.batch.generator import BatchGenerator
    from tokenloom.errors import ArgumentError, CheckpointError, GenerationError, OutOfMemoryError, TokenloomError
    from tokenloom.evaluate.perplexity import Perplexity, perplexity
    from tokenloom.loading.loader import load, load_tokenizer
    from tokenloom.model import Model
    from tokenloom.options import Request
    from tokenloom.quantizer.api import quantize
    from tokenloom.quantizer.result import Quantized
    from tokenloom.results import Completion, ModelInfo, Piece, Timings, Token, ToolCall, ToolCallDelta, Usage, to_json
    from tokenloom.streams import AsyncStream, Stream
    from tokenloom.tokenizer import Tokenizer

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """The names are imported at first use, so that the command can take charge of Ctrl-C before any slow import."""
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module in (
            "errors",
            "results",
            "options",
            "tokenizer",
            "streams",
            "model",
            "loading.loader",
            "evaluate.perplexity",
            "quantizer.api",
            "batch.generator",
        ):
            if name in (found := vars(importlib.import_module(f"{__name__}.{module}"))):
                return globals().setdefault(name, found[name])
        raise AssertionError(name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ArgumentError",
    "AsyncStream",
    "BatchGenerator",
    "CheckpointError",
    "Completion",
    "GenerationError",
    "Model",
    "ModelInfo",
    "OutOfMemoryError",
    "Perplexity",
    "Piece",
    "Quantized",
    "Request",
    "Stream",
    "Timings",
    "Token",
    "Tokenizer",
    "TokenloomError",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "load",
    "load_tokenizer",
    "perplexity",
    "quantize",
    "to_json",
]
