"""vanilla-llama's `LLaMAInference`, for Meta's checkpoints, merged or in shards."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import PARAMS, TOKENIZER_MODEL
from tokenloom.compat._arrays import id_rows, like, plain
from tokenloom.compat._devices import DEFAULT_DEVICE, from_accelerate
from tokenloom.compat._keywords import draw_seed
from tokenloom.compat._loading import PlacedModel, native_loader
from tokenloom.compat._records import AttrDict
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.model import Model, pipeline_of
from tokenloom.tokenizer import codec_of

__all__ = ["LLaMAInference"]

_WEIGHTS = ("state_dict.pth", "consolidated.00.pth")
_LIMITS = {"max_seq_len": 2048, "max_batch_size": 1}
_PARAMETERS = (
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of", "ffn_dim_multiplier"),
    *("norm_eps", "rope_theta", "use_scaled_rope"),
)


class _MissingFileError(CheckpointError, AssertionError):
    """Callers of the original catch AssertionError."""


class _Tokenizer:
    """Meta's tokenizer. It uses SentencePiece if the file allows, so that a special token's text stays text."""

    def __init__(self, model: PlacedModel, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model
        self.sp_model: Any = None
        with contextlib.suppress(OSError, RuntimeError):  # Llama 3's file is tiktoken's
            self.sp_model = SentencePieceProcessor(model_file=str(path))
        codec = codec_of(model.native)
        self.n_words = codec.size
        self.bos_id, self.eos_id, self.pad_id = (
            -1 if (id := codec.token_to_id(codec.special_tokens.get(name, ""))) is None else id
            for name in ("bos_token", "eos_token", "pad_token")
        )

    def encode(self, s: str, bos: bool, eos: bool) -> list[int]:
        checks.text("a text", s)
        ids = (
            self._model.native.encode(s, add_special_tokens=False) if self.sp_model is None else self.sp_model.encode(s)
        )
        return [*([self.bos_id] if bos else []), *ids, *([self.eos_id] if eos else [])]

    def decode(self, t: Sequence[int]) -> str:
        ids = [id for id in checks.token_ids("t", plain(t), self._model.native.info.vocab_size) if id < self.n_words]
        if self.sp_model is None:
            return self._model.native.decode(ids, skip_special_tokens=True)
        return str(self.sp_model.decode(ids))


class _Transformer(PlacedModel):
    def __init__(self, loader: Callable[..., Model], device_map: object, params: Mapping[str, Any]) -> None:
        super().__init__(loader, from_accelerate(device_map))
        self.vocab_size = self.native.info.vocab_size
        self.params = AttrDict(params, vocab_size=self.vocab_size)
        self.n_layers = params["n_layers"]
        self._rows: list[list[int]] = []

    def forward(self, tokens: Any, start_pos: int) -> Any:
        """Returns the last position's logits, [rows, vocabulary]. Earlier calls gave the tokens before `start_pos`."""
        new = id_rows("tokens", tokens, self.vocab_size)
        seen = self._rows[: len(new)] if len(self._rows) >= len(new) else [[]] * len(new)
        start = checks.integer("start_pos", start_pos, 0, len(seen[0]))
        rows = [before[:start] + row for before, row in zip(seen, new, strict=True)]
        logits = self._last_logits(rows, 1)[:, 0]
        self._rows = rows
        return like(tokens, logits, "float32")

    __call__ = forward


class _Generator:
    def __init__(self, model: _Transformer, tokenizer: _Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer

    def generate(
        self,
        prompts: Sequence[str],
        max_gen_len: int,
        temperature: float = 0.8,
        top_p: float = 0.95,
        stop_ids: Sequence[int] | None = None,
        stop_words: Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
    ) -> tuple[list[str], dict[str, Any]]:
        if not isinstance(prompts, list | tuple):
            checks.refuse("texts", prompts, "a list of strings")
        native = self.model.native
        inputs = [self.tokenizer.encode(text, bos=True, eos=False) for text in prompts]
        longest, window = max(map(len, inputs), default=0), native.info.context_length
        if longest >= window:
            raise ArgumentError(f"A text has {longest} tokens and max_seq_len is {window}. Shorten it, or raise that")
        replies = native.generate_many(
            inputs,
            max_tokens=checks.integer("max_gen_len", max_gen_len, 0),
            temperature=temperature,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            stop_ids=stop_ids,
            stop=stop_words,
            seed=draw_seed(),
        )
        outputs = [r.token_ids[:-1] if r.stopped_by in pipeline_of(native).end_ids else r.token_ids for r in replies]
        texts = [self.tokenizer.decode(prompt + output) for prompt, output in zip(inputs, outputs, strict=True)]
        return texts, {"num_input_tokens": list(map(len, inputs)), "num_generated_tokens": list(map(len, outputs))}


class LLaMAInference:
    """Loads `<llama_path>/<model>`. `kwargs` override its parameters; any number of texts fit any `max_batch_size`."""

    def __init__(self, llama_path: Source, model: str, device_map: object = DEFAULT_DEVICE, **kwargs: Any) -> None:
        checks.known_names(kwargs, (*_LIMITS, *_PARAMETERS))
        folder = Path(llama_path).expanduser() / model
        if not os.path.exists(folder / PARAMS) or not any(os.path.exists(folder / name) for name in _WEIGHTS):
            raise _MissingFileError(
                f"Model {model} does not exist: {folder} must hold {PARAMS}, and {' or '.join(_WEIGHTS)}"
            )
        tokenizer = next((p for p in (folder / TOKENIZER_MODEL, folder.parent / TOKENIZER_MODEL) if p.exists()), None)
        if tokenizer is None:
            raise _MissingFileError(f"Missing tokenizer in {llama_path}: there is no {TOKENIZER_MODEL}")
        stored = Config.read(folder / PARAMS).values
        params = {**_LIMITS, **stored, **kwargs}
        limits = {name: checks.integer(name, params[name], 1) for name in _LIMITS}
        changes = {name: value for name, value in kwargs.items() if name not in _LIMITS and value != stored.get(name)}
        load, files = native_loader(context_length=limits["max_seq_len"]), (folder.absolute(), tokenizer.absolute())

        def loader(**place: Any) -> Model:
            with _overridden(*files, stored, changes) as source:
                return load(source, **place)

        self.model = _Transformer(loader, device_map, params)
        self.tokenizer = _Tokenizer(self.model, tokenizer)
        self.generator = _Generator(self.model, self.tokenizer)

    def generate(
        self,
        texts: Sequence[str],
        temperature: float = 0.8,
        top_p: float = 0.95,
        max_length: int = 256,
        repetition_penalty: float = 1,
        stop_ids: Sequence[int] | None = None,
        stop_words: Sequence[str] | None = None,
        **unknown: Any,
    ) -> tuple[list[str], dict[str, Any]]:
        """Returns each text with its continuation, and statistics. A stop id or word counts in `max_length`."""
        known = ("temperature", "top_p", "max_length", "repetition_penalty", "stop_ids", "stop_words")
        checks.known_names(unknown, known)
        most = checks.integer("max_length", max_length, 0)
        started = time.perf_counter()
        results, stats = self.generator.generate(
            texts, most, temperature, top_p, stop_ids, stop_words, repetition_penalty
        )
        stats["total_seconds"] = time.perf_counter() - started
        stats["tok/s"] = max(stats["num_generated_tokens"], default=0) / stats["total_seconds"]
        return results, stats


@contextlib.contextmanager
def _overridden(folder: Path, tokenizer: Path, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Iterator[Path]:
    """Yields `folder`, or with `changes` a temporary one that has those parameters and links to the same files."""
    if not changes:
        yield folder
        return
    for name, value in changes.items():
        if value is not None and not isinstance(value, int | float):
            checks.refuse(name, value, "a number")
    with tempfile.TemporaryDirectory() as temporary:
        staged = Path(temporary)
        (staged / PARAMS).write_text(json.dumps({**stored, **changes}))
        for file in (tokenizer, *folder.glob("*.pth")):
            (staged / file.name).symlink_to(file.absolute())
        try:
            yield staged
        except CheckpointError as error:
            cause = str(error).replace(temporary, str(folder))
            raise ArgumentError(f"{folder} does not load with {changes}: {cause}") from None
