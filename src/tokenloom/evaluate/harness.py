"""Tokenloom as a model of lm-evaluation-harness. Importing this registers it under the name `tokenloom`."""

import hashlib
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from tokenloom.backends.devices import gpu_count
from tokenloom.chat.conversation import read_conversation
from tokenloom.chat.format import ChatFormat, chat_format
from tokenloom.errors import ArgumentError
from tokenloom.evaluate.likelihoods import Pair, likelihoods
from tokenloom.inputs import checks
from tokenloom.loading.loader import load
from tokenloom.loading.sources import Source
from tokenloom.model import Model
from tokenloom.options import Request
from tokenloom.tokenizer import codec_of

_GENERATIONS_AT_ONCE = 64
_HARNESS_DEVICE = "cuda:0"  # what its command passes when no device is named


class TokenloomLM(TemplateLM):  # type: ignore[misc]
    """Wraps `pretrained`, a Model or a source to load with `load_options`. The batch sizes have no effect."""

    def __init__(
        self,
        pretrained: Source | Model | None = None,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **load_options: Any,
    ) -> None:
        super().__init__()
        self._add_special = add_bos_token is None or checks.boolean("add_bos_token", add_bos_token)
        self._think_end = None if think_end_token is None else checks.text("think_end_token", think_end_token)
        self._template_args = {}
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = checks.boolean("enable_thinking", enable_thinking)
        self._model = _model_for(pretrained, load_options)
        self._codec = codec_of(self._model)
        self._name = self._model.info.family if isinstance(pretrained, Model) else str(pretrained)
        window = self._model.info.usable_context_length
        self.max_length = window if max_length is None else checks.integer("max_length", max_length, 1, window)

    @property
    def eot_token_id(self) -> int:
        if (id := self._special_id("eos_token")) is None and (id := min(self._codec.end_ids, default=None)) is None:
            raise ArgumentError("This task scores text after a start or end token, and the tokenizer names neither")
        return id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (id := self._special_id("bos_token")) is None else id

    @property
    def tokenizer_name(self) -> str:
        """The harness caches rendered prompts under this name, so it follows all that a template reads."""
        state = repr((self.chat_template(True), self._template_args, self._codec.special_tokens))
        return f"{self._name.replace('/', '__')}-{hashlib.sha256(state.encode()).hexdigest()[:12]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            start = self._codec.special_tokens.get("bos_token")
            add_special_tokens = self._add_special and not (start and string.startswith(start))
        return self._model.encode(string, add_special_tokens=None if add_special_tokens else False)  # BOS, and no EOS

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ArgumentError(
                "A chat template cannot be chosen by name. Give its text as the model's <opt:chat_template>"
            )
        return self._chat_format().template.source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"continue_final_message": not add_generation_prompt}
        return self._chat_format().text(read_conversation(chat_history, (), self._template_args | ending))[0]

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [self._fit(*request) for request in requests]
        answers = [(0.0, False)] * len(pairs)
        for index, answer in self._score(pairs, disable_tqdm):
            answers[index] = answer
            self.cache_hook.add_partial("loglikelihood", requests[index][0], answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, pairs = [], []
        for owner, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(owner)
                pairs.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in sorted(self._score(pairs, disable_tqdm)):
            totals[owners[index]] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        planned = [self._generation_request(*request.args) for request in requests]
        texts: list[str] = []
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as bar:
            for start in range(0, len(planned), _GENERATIONS_AT_ONCE):
                batch = planned[start : start + _GENERATIONS_AT_ONCE]
                for request, completion in zip(batch, self._model.generate_many(batch), strict=True):
                    whole = self._model.decode(completion.token_ids, skip_special_tokens=True)
                    text = postprocess_generated_text(whole, request.options["stop"], self._think_end)
                    self.cache_hook.add_partial("generate_until", requests[len(texts)].args, text)
                    texts.append(text)
                bar.update(len(batch))
        return texts

    def _special_id(self, name: str) -> int | None:
        text = self._codec.special_tokens.get(name)
        return None if text is None else self._codec.token_to_id(text)

    def _chat_format(self) -> ChatFormat:
        if self._codec.template is None:
            raise ArgumentError("This model has no chat template. Leave out --apply_chat_template, or give it one")
        return chat_format(self._codec)

    def _score(self, pairs: Sequence[Pair], quiet: bool) -> Iterator[tuple[int, tuple[float, bool]]]:
        yield from tqdm(likelihoods(self._model, pairs), total=len(pairs), desc="Scoring", disable=quiet)

    def _fit(self, texts: tuple[str, str], context: list[int], continuation: list[int]) -> Pair:
        if not 0 < len(continuation) <= self.max_length:
            raise ArgumentError(
                f"The continuation {texts[1][:60]!r} adds {len(continuation)} tokens to its context, and only 1 to "
                f"{self.max_length} can be scored. Check the task's choices and delimiter, and max_length"
            )
        return self._truncate_left(context, self.max_length + 1 - len(continuation)), continuation

    def _truncate_left(self, context: list[int], room: int) -> list[int]:
        if len(context) > room:
            warnings.warn(f"Some contexts lose their start, to fit in {self.max_length} tokens", stacklevel=1)
        return context[-room:] or [self.prefix_token_id]

    def _generation_request(self, context: str, arguments: dict[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(arguments))
        most = checks.integer("max_gen_toks", options.pop("max_gen_toks"), 0)
        if most >= self.max_length:
            raise ArgumentError(
                f"The task asks for {most} new tokens, which leaves no room for a prompt in {self.max_length}. "
                "Lower max_gen_toks, or raise max_length"
            )
        ids = self._truncate_left(self.tok_encode(context), self.max_length - most)
        if "max_length" in options:
            most = max(0, checks.integer("max_length", options.pop("max_length"), 1) - len(ids))
        if (beams := options.pop("num_beams", 1)) != 1:
            checks.refuse("num_beams", beams, "1, as there is no beam search")
        if "min_new_tokens" in options:
            options["min_tokens"] = options.pop("min_new_tokens")
        if options.pop("do_sample"):
            options.setdefault("seed", random.getrandbits(48))  # the harness seeds this generator
        else:
            options["temperature"] = 0
        options["stop"] = [stop for stop in options.pop("until") if stop]
        options |= {"max_tokens": most, "skip_special_tokens": False}  # a stop string may be a special token
        for penalty in ("presence_penalty", "frequency_penalty"):  # Transformers does not read a checkpoint's
            options.setdefault(penalty, 0)
        return Request(ids, **options)


register_model("tokenloom")(TokenloomLM)


def _model_for(pretrained: Source | Model | None, options: dict[str, Any]) -> Model:
    if pretrained is None:
        raise ArgumentError("No model is named. Give --model_args pretrained=MODEL")
    if isinstance(pretrained, Model):
        if options:
            raise ArgumentError(f"The model is already loaded, so {', '.join(options)} cannot be applied to it")
        return pretrained
    if options.get("device") == _HARNESS_DEVICE and not gpu_count():
        warnings.warn("No GPU was found, so the model runs on the CPU. --device cpu says so outright", stacklevel=1)
        options = options | {"device": "cpu"}
    return load(pretrained, **options)
