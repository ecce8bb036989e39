"""`LocalLM` and `HFModel` from jetson-containers' `local_llm`."""

import os
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, NoReturn

from tokenloom.compat._arrays import id_rows, is_tensor
from tokenloom.compat._causal_lm import SEQLEN, CausalLM
from tokenloom.compat._devices import DEFAULT_DEVICE
from tokenloom.compat._records import AttrDict
from tokenloom.compat._tokenizer import AutoTokenizer
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.system.terminal import write
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.tokenizer import codec_of

__all__ = ["HFModel", "LocalLM"]


class LocalLM:
    """The base class. Get a model from `from_pretrained`."""

    def __init__(self) -> None:
        self.config = AttrDict(name="", api="")
        self.stats = AttrDict()

    @staticmethod
    def from_pretrained(model: Source, quant: Source | None = None, api: str | None = None, **kwargs: Any) -> "HFModel":
        """Loads an HFModel for every `api`, since the files tell their format. `quant` is a weights file."""
        api = checks.one_of("api", api or "hf", ("hf", "auto_gptq", "awq"))
        write(f"-- loading {model} with {api.upper()}\n")
        started = time.perf_counter()
        loaded = HFModel(model, quant=quant, **kwargs)
        name = os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model
        loaded.config.update(name=name, api=api, load_time=time.perf_counter() - started)
        return loaded

    def generate(self, inputs: Any, streaming: bool = True, **kwargs: Any) -> Any:
        raise NotImplementedError("LocalLM is only a base class. Get a model from LocalLM.from_pretrained")


class HFModel(LocalLM):
    def __init__(
        self,
        model_path: Source,
        load: bool = True,
        init_empty_weights: bool = False,
        *,
        quant: Source | None = None,
        **unknown: NoReturn,
    ) -> None:
        super().__init__()
        checks.known_names(unknown, ("load", "init_empty_weights", "quant"))
        self.model_path = model_path
        self.model = CausalLM(model_path, weights=not init_empty_weights, weights_file=quant) if load else None
        native = self.model.native if self.model and not init_empty_weights else None
        self.tokenizer = (
            AutoTokenizer(codec_of(native), model_path) if native else AutoTokenizer.from_pretrained(model_path)
        )
        if self.model:
            stated = self.model.config
            self.config.type = stated.get("model_type")
            self.config.max_length = (
                native.info.context_length if native else stated.get("max_position_embeddings", SEQLEN)
            )
            self.config.vocab_size = native.info.vocab_size if native else stated.get("vocab_size")

    @property
    def device(self) -> str:
        return self.model.device if self.model else DEFAULT_DEVICE

    def generate(self, inputs: Any, streaming: bool = True, **kwargs: Any) -> Any:
        """Returns an iterator over the new text, or without `streaming` one string that starts with the prompt.

        The keywords are those of Transformers' `generate`, and `skip_special_tokens`.
        """
        if self.model is None:
            raise ArgumentError("This model was made with load=False, so it has only a tokenizer")
        skip_special_tokens = checks.boolean("skip_special_tokens", kwargs.pop("skip_special_tokens", True))
        kwargs.setdefault("do_sample", False)
        native = self.model.native
        ids = pipeline_of(native).prompt_ids(inputs) if isinstance(inputs, str) else inputs
        rows = id_rows("inputs", ids, native.info.vocab_size)
        pieces = self.model.stream_ids(ids if is_tensor(ids) else rows, **kwargs)

        self.stats.clear()
        self.stats.update(encode_tokens=len(rows[0]), decode_tokens=0, decode_time=0.0, decode_rate=0.0)
        if streaming:
            texts = _texts(pieces, codec_of(native), skip_special_tokens, self.stats)
            next(texts, None)
            return texts
        started = time.perf_counter()
        new = [id for piece in pieces for id in piece]
        seconds = time.perf_counter() - started
        self.stats.update(decode_tokens=len(new), decode_time=seconds, decode_rate=len(new) / seconds)
        return self.tokenizer.decode(rows[0] + new, skip_special_tokens)


def _texts(
    pieces: Generator[list[int], None, None], codec: Codec, skip_special_tokens: bool, stats: AttrDict
) -> Generator[str, None, None]:
    """Yields an empty string once the prompt has been read, and then the text. The reader's time is not counted."""
    detokenizer = Detokenizer(())  # the pieces' own text would leave out an end token or stop string
    with closing(pieces):
        tokens, decoding, started = 0, 0.0, time.perf_counter()
        for index, piece in enumerate(pieces):
            seconds = time.perf_counter() - started
            if index:
                decoding += seconds
            else:
                stats.prefill_latency = seconds
                yield ""
            tokens += len(piece)
            stats.update(decode_tokens=tokens, decode_time=decoding, decode_rate=index / decoding if decoding else 0.0)
            shown = [id for id in piece if not (skip_special_tokens and id in codec.special_ids)]
            text, _ = detokenizer.feed(b"".join(codec.bytes[id] for id in shown))
            if text:
                yield text
            started = time.perf_counter()
    if rest := detokenizer.flush():
        yield rest
