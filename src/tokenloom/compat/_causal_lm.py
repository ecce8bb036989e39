"""A model with Transformers' calls."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NoReturn

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG, GENERATION_CONFIG
from tokenloom.compat import _keywords
from tokenloom.compat._arrays import id_rows, like, plain
from tokenloom.compat._devices import DEFAULT_DEVICE, check_device
from tokenloom.compat._loading import PlacedModel, absolute_source, native_loader
from tokenloom.compat._processors import LogitsProcessorList, StoppingCriteriaList
from tokenloom.compat._records import AttrDict, ModelOutput
from tokenloom.compat._stepwise import GenerateCall, steps
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.loader import read_source_config
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.streams import Stream

SEQLEN = 2048  # what the scripts set, whatever the model
_MOST_COPIES = 4096

# Transformers answers to the first name of each, whichever the file has.
_ALIASES = [
    ("hidden_size", "n_embd", "n_embed"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "max_sequence_length", "n_positions", "seq_length"),
]


@dataclass(frozen=True)
class PastKeyValues:
    """Stands in for `past_key_values`. The engine finds the keys and values from the tokens."""

    rows: list[list[int | None]]  # None is padding


def _stored_generation(config: Config) -> Config:
    beside = config.path.with_name(GENERATION_CONFIG)
    return Config.read(beside) if config.path.name == CONFIG and beside.exists() else config


class CausalLM(PlacedModel):
    def __init__(
        self,
        source: Source,
        device: object = DEFAULT_DEVICE,
        *,
        weights: bool = True,
        weights_file: Source | None = None,
        revision: str | None = None,
        **load_options: Any,
    ) -> None:
        files = {"source": absolute_source(source), "weights_file": absolute_source(weights_file), "revision": revision}
        super().__init__(native_loader(**files, **load_options) if weights else None, check_device(device))
        config = read_source_config(source, revision)
        self.config = AttrDict(config.values)
        for names in _ALIASES:
            if stated := [config.get(name) for name in names if config.get(name) is not None]:
                self.config[names[0]] = stated[0]
        window = self.native.info.context_length if weights else self.config.get("max_position_embeddings", SEQLEN)
        self.config.max_length = config.get("max_length") or window
        stored = _stored_generation(config)
        ids = {name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        self.generation_config = AttrDict(_keywords.SUPPORTED | ids | _keywords.settings_in(stored.values))
        self.seqlen = SEQLEN
        self._stored_end = plain(self.generation_config.eos_token_id)
        self._stored = Config(stored.path, deepcopy(stored.values))  # callers change `generation_config` in place

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        past_key_values: PastKeyValues | None = None,
        use_cache: bool = True,
        **unknown: NoReturn,
    ) -> ModelOutput:
        """Returns the logits of `input_ids`, [rows, n, vocabulary], which follow the tokens of `past_key_values`."""
        checks.known_names(unknown, ("input_ids", "attention_mask", "past_key_values", "use_cache"))
        new = id_rows("input_ids", input_ids, self.native.info.vocab_size)
        past = PastKeyValues([[]] * len(new)) if past_key_values is None else past_key_values
        if not isinstance(past, PastKeyValues) or len(past.rows) != len(new):
            checks.refuse("past_key_values", past, "what this model returned for as many rows")
        rows = _masked([[*before, *row] for before, row in zip(past.rows, new, strict=True)], attention_mask)
        logits = like(input_ids, self._last_logits(rows, len(new[0])), "float32")
        return ModelOutput(logits=logits, past_key_values=PastKeyValues(rows))

    def generate(self, inputs: Any = None, *, input_ids: Any = None, streamer: Any = None, **keywords: Any) -> Any:
        """Returns the prompts and their continuations, [rows, n + new]: a tensor for a tensor, or else an array."""
        try:
            if inputs is not None and input_ids is not None:
                raise ArgumentError("Give the prompt as inputs or as input_ids, not as both")
            given = input_ids if inputs is None else inputs
            call = self._translate(given, keywords)
            if streamer is not None:
                replies: list[list[int]] = [[]]
                with closing(self._new_ids(call, "a streamer")) as pieces:
                    streamer.put(like(given, call.rows))
                    for ids in pieces:
                        streamer.put(like(given, ids))
                        replies[0] += ids
            elif call.is_stepwise:
                columns = list(steps(self.native, call))
                replies = [[tokens[row] for tokens in columns] for row in range(len(call.rows))]
            else:
                replies = [reply.token_ids for reply in self.native.generate_many(call.prompts, **call.options)]
        finally:
            if streamer is not None:
                streamer.end()  # or its reader would wait for ever after an error
        longest = max(map(len, replies))
        padded = [reply + [call.pad] * (longest - len(reply)) for reply in replies]
        sequences = like(given, [row + reply for row, reply in zip(call.rows, padded, strict=True)])
        return (
            ModelOutput(sequences=sequences, scores=call.scores and tuple(call.scores))
            if call.returns_dict
            else sequences
        )

    def stream(self, ids: Any, /, **keywords: Any) -> Stream:
        """Streams one sequence's text, with those keywords of `generate` that are no functions."""
        call = self._translate(ids, keywords)
        return self.native.stream(call.only_prompt("this call"), **call.options)

    def stream_ids(self, ids: Any, /, **keywords: Any) -> Generator[list[int], None, None]:
        """Streams one sequence's new ids, with the keywords of `generate`."""
        return self._new_ids(self._translate(ids, keywords), "this call")

    def _new_ids(self, call: GenerateCall, taker: str) -> Generator[list[int], None, None]:
        prompt = call.only_prompt(taker)
        return steps(self.native, call) if call.is_stepwise else _ids_of(self.native.stream(prompt, **call.options))

    def _translate(self, ids: Any, keywords: Mapping[str, Any]) -> GenerateCall:
        keywords = dict(keywords)
        mask = keywords.pop("attention_mask", None)
        keywords.pop("tokenizer", None)  # Transformers needs one for stop_strings; this model has its own
        processors, criteria = (_functions(name, keywords.pop(name, None)) for name in _keywords.FUNCTIONS)
        settings, vocab_size = _keywords.merge(self.generation_config, keywords), self.native.info.vocab_size
        if ids is None and settings["bos_token_id"] is not None:
            ids = [settings["bos_token_id"]]
        rows = id_rows("input_ids", ids, vocab_size)
        copies = checks.integer("num_return_sequences", settings["num_return_sequences"], 1, _MOST_COPIES)
        if copies > 1 and not settings["do_sample"]:
            raise ArgumentError("num_return_sequences above 1 needs do_sample=True")

        # Every end token of the checkpoint counts, until the caller names others.
        end = settings["eos_token_id"]
        own_ends = "eos_token_id" in keywords or end != self._stored_end
        ends = [] if end is None else [end] if isinstance(end, int) else end
        options = {
            **_keywords.lengths(settings, len(rows[0])),
            **_keywords.sampling(settings, vocab_size, self._stored),
            "ignore_eos": own_ends,
            "stop_ids": checks.token_ids("eos_token_id", ends, vocab_size) if own_ends else None,
        }
        pad = settings["pad_token_id"]
        if pad is None:
            pad = ends[0] if ends else min(pipeline_of(self.native).end_ids, default=0)
        return GenerateCall(
            given=ids,
            rows=[row for row in rows for _ in range(copies)],
            prompts=[[id for id in row if id is not None] for row in _masked(rows, mask) for _ in range(copies)],
            options=options,
            pad=checks.integer("pad_token_id", pad, -(2**31), 2**31),
            processors=LogitsProcessorList(processors),
            criteria=StoppingCriteriaList(criteria),
            returns_dict=bool(settings["return_dict_in_generate"]),
            scores=[] if settings["return_dict_in_generate"] and settings["output_scores"] else None,
        )


def _ids_of(stream: Stream) -> Generator[list[int], None, None]:
    with stream:
        yield from (piece.token_ids for piece in stream)


def _functions(name: str, given: Any) -> Sequence[Any]:
    if given is not None and not (isinstance(given, list | tuple) and all(map(callable, given))):
        checks.refuse(name, given, "a list of functions of (input_ids, scores)")
    return given or ()


def _masked(rows: Sequence[Sequence[int | None]], attention_mask: Any) -> list[list[int | None]]:
    """Puts None in the place of padding."""
    if attention_mask is None:
        return [*map(list, rows)]
    is_array = hasattr(attention_mask, "tolist")  # which may hold booleans or floats
    mask = id_rows("attention_mask", (attention_mask != 0) * 1 if is_array else attention_mask, 2)
    if (len(mask), len(mask[0])) != (len(rows), len(rows[0])) or not all(map(any, mask)):
        checks.refuse("attention_mask", mask, f"shaped [{len(rows)}, {len(rows[0])}], with a 1 in every row")
    return [[id if seen else None for id, seen in zip(*pair, strict=True)] for pair in zip(rows, mask, strict=True)]
