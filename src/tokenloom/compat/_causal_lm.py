"""A model with Transformers' calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from tokenloom import checks
from tokenloom.checkpoint.config import Config
from tokenloom.compat import _keywords
from tokenloom.compat._arrays import check_device, id_rows, like, plain
from tokenloom.compat._loading import load_native
from tokenloom.compat._logits import last_logits
from tokenloom.compat._records import AttrDict
from tokenloom.errors import ArgumentError
from tokenloom.loading import Source, read_source_config
from tokenloom.model import Model
from tokenloom.streams import Stream

SEQLEN = 2048  # what the scripts set, whatever the model

# Transformers answers to the first name of each, whichever the file has.
_ALIASES = [
    ("hidden_size", "n_embd", "n_embed"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "max_sequence_length", "n_positions", "seq_length"),
]


@dataclass(frozen=True)
class Past:
    """Stands in for `past_key_values`. The engine finds the keys and values from the tokens."""

    rows: list[list[int]]


@dataclass(frozen=True)
class Output:
    logits: Any
    past_key_values: Past


def _generation_config(config: Config) -> AttrDict:
    beside = config.path.with_name("generation_config.json")
    stored = (Config.read(beside) if config.path.name == "config.json" and beside.exists() else config).values
    ids = {name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return AttrDict(_keywords.HONOURED | ids | _keywords.settings_in(stored))


class CausalLM:
    """`native` is the Tokenloom model underneath."""

    device = "cpu"

    def __init__(self, source: Source, *, weights: bool = True, **load_options: Any) -> None:
        self._native = load_native(source, **load_options) if weights else None
        config = read_source_config(source)
        self.config = AttrDict(config.values)
        for names in _ALIASES:
            if stated := [config.get(name) for name in names if config.get(name) is not None]:
                self.config[names[0]] = stated[0]
        self.generation_config = _generation_config(config)
        self.seqlen = SEQLEN
        self._stored_end = plain(self.generation_config.eos_token_id)

    @property
    def native(self) -> Model:
        if self._native is None:
            raise ArgumentError("This model has no weights, so it cannot run. Load it without init_empty_weights")
        return self._native

    def eval(self) -> Self:
        return self

    def to(self, device: object) -> Self:
        check_device(device)
        return self

    def cuda(self, device: object = None) -> Self:
        return self.to(device)

    def cpu(self) -> Self:
        return self

    def __call__(
        self, input_ids: Any, *, past_key_values: Past | None = None, use_cache: bool = True, **unknown: NoReturn
    ) -> Output:
        """The logits of `input_ids`, [rows, n, vocabulary], which follow the tokens of `past_key_values`."""
        checks.known_names(unknown, ("input_ids", "past_key_values", "use_cache"))
        new = id_rows("input_ids", input_ids, self.native.info.vocab_size)
        past = Past([[]] * len(new)) if past_key_values is None else past_key_values
        if not isinstance(past, Past) or len(past.rows) != len(new):
            checks.refuse("past_key_values", past, "what this model returned for as many rows")
        rows = [before + row for before, row in zip(past.rows, new, strict=True)]
        return Output(like(input_ids, last_logits(self.native, rows, len(new[0])), "float32"), Past(rows))

    def generate(
        self,
        inputs: Any = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        streamer: Any = None,
        tokenizer: object = None,  # Transformers needs one for stop_strings; this model has its own
        **keywords: Any,
    ) -> Any:
        """The prompts and their continuations, [rows, n + new]: a tensor for a tensor, and otherwise an array."""
        try:
            if inputs is not None and input_ids is not None:
                raise ArgumentError("Give the prompt as inputs or as input_ids, not as both")
            given = input_ids if inputs is None else inputs
            settings = _keywords.merge(self.generation_config, keywords)
            if given is None and settings["bos_token_id"] is not None:
                given = [settings["bos_token_id"]]
            rows = id_rows("input_ids", given, self.native.info.vocab_size)
            options = self._options(settings, len(rows[0]), own_ends="eos_token_id" in keywords)
            copies = checks.integer("num_return_sequences", settings["num_return_sequences"], 1, 4096)
            if copies > 1 and not settings["do_sample"]:
                raise ArgumentError("num_return_sequences above 1 needs do_sample=True")
            prompts = [prompt for prompt in _unmasked(rows, attention_mask) for _ in range(copies)]
            if streamer is None:
                replies = [reply.token_ids for reply in self.native.generate_many(prompts, **options)]
            elif len(prompts) == 1:
                replies = [[]]
                with self.native.stream(prompts[0], **options) as pieces:
                    streamer.put(like(given, rows))
                    for piece in pieces:
                        streamer.put(like(given, piece.token_ids))
                        replies[0] += piece.token_ids
            else:
                raise ArgumentError(f"streamer takes one sequence, not {len(prompts)}")
        finally:
            if streamer is not None:
                streamer.end()  # or its reader would wait for ever after an error
        longest = max(map(len, replies))
        pad = settings["pad_token_id"]
        if pad is None:
            pad = min(options["stop_ids"] or self.native._end_ids, default=0)
        padding = [checks.integer("pad_token_id", pad, -(2**31), 2**31)]
        return like(given, [rows[i // copies] + r + padding * (longest - len(r)) for i, r in enumerate(replies)])

    def _options(self, settings: Mapping[str, Any], width: int, own_ends: bool) -> dict[str, Any]:
        """Every end token of the checkpoint counts, until the caller names others."""
        vocab_size, end = self.native.info.vocab_size, settings["eos_token_id"]
        own_ends = own_ends or end != self._stored_end
        ends = [] if end is None or not own_ends else [end] if isinstance(end, int) else end
        return {
            **_keywords.lengths(settings, width),
            **_keywords.sampling(settings, vocab_size),
            "ignore_eos": own_ends,
            "stop_ids": checks.token_ids("eos_token_id", ends, vocab_size),
        }


def _unmasked(rows: list[list[int]], attention_mask: object) -> list[list[int]]:
    if attention_mask is None:
        return rows
    mask = plain(attention_mask)
    if not isinstance(mask, list) or [len(m) if isinstance(m, list) else None for m in mask] != list(map(len, rows)):
        checks.refuse("attention_mask", attention_mask, f"shaped [{len(rows)}, {len(rows[0])}], as input_ids is")
    return [[id for id, seen in zip(*pair, strict=True) if seen] for pair in zip(rows, mask, strict=True)]


def stream(model: CausalLM, prompt: list[int], **keywords: Any) -> Stream:
    """One sequence of `generate`, a piece at a time."""
    settings = _keywords.merge(model.generation_config, keywords)
    if keywords.get("num_return_sequences", 1) != 1:
        checks.refuse("num_return_sequences", keywords["num_return_sequences"], "1 for a stream")
    return model.native.stream(prompt, **model._options(settings, len(prompt), own_ends="eos_token_id" in keywords))
