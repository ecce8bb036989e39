"""Models whose replies are scripted, and checked against a grammar's masks."""

import json

import tokenizers
import transformers

import tokenloom
from support import toys
from support.steps import engine_of
from tokenloom.backends import Choice, Outcome
from tokenloom.tokenizer import codec_of

ASK = [{"role": "user", "content": "Hi"}]


def write_model(path, added):
    """Writes the smallest Llama, with the tokens `added`, each mapped to whether it is special."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=toys.VOCAB_SIZE + max(30, len(added)), max_position_embeddings=4096, **sizes
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    toys.write_tokenizer(path, sentencepiece_style=False)
    first = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json")).get_vocab_size()
    tokens = [{"content": text, "special": special} for text, special in added.items()]
    toys.edit_json(path / "tokenizer_config.json", added_tokens_decoder=dict(enumerate(tokens, first)))
    return path


def calls_of(completion):
    return [(call.name, call.arguments) for call in completion.tool_calls]


def parsed(reply):
    return [(name, json.loads(arguments)) for name, arguments in calls_of(reply)]


def shown(model, messages, **options):
    return model.decode(model.encode(messages, **options))


class RefusedError(Exception):
    pass


class Actor:
    """A model that says what it is told to, in the longest tokens that its grammar allows or in random ones."""

    def __init__(self, folder, template):
        self.model = tokenloom.load(folder, chat_template=template, context_length=4096, speculate=False, threads=1)
        engine_of(self.model).backend.step = lambda batch: [self._step(work) for work in batch]
        codec = codec_of(self.model)
        self._end = codec.token_to_id("</s>")
        self._spelt = {}  # by first byte, longest first
        for id in sorted(range(codec.size), key=lambda id: -len(codec.bytes[id])):
            self._spelt.setdefault(codec.bytes[id][:1], []).append((codec.bytes[id], id))

    def _step(self, work):
        width = len(work.allowed or b"") // (work.wanted or 1)
        masks = [work.allowed and work.allowed[row * width :][:width] for row in range(work.wanted)]
        try:
            return Outcome([Choice(self._choose(mask)) for mask in masks])
        except RefusedError as error:
            return Outcome(error=error)

    def _choose(self, mask):
        fitting = [
            (data, id) for data, id in self._spelt.get(self._left[:1], ()) if data and self._left.startswith(data)
        ]
        fitting = [(data, id) for data, id in fitting or [(b"", self._end)] if not mask or mask[id // 8] >> id % 8 & 1]
        if not fitting:
            raise RefusedError(self._left)
        data, id = self._random.choice(fitting) if self._random else fitting[0]
        self._left = self._left.removeprefix(data)
        return id

    def say(self, reply, cuts=None, prompt=ASK, **options):
        """Also checks that the pieces add up."""
        self._left, self._random = reply.encode(), cuts
        pieces = list(self.model.stream(prompt, **{"seed": 1} | options))
        whole, calls = pieces[-1].completion, []
        for delta in (delta for piece in pieces for delta in piece.tool_calls):
            if delta.id:
                calls.append([delta.id, delta.name, ""])
            assert delta.index == len(calls) - 1
            calls[-1][2] += delta.arguments
        assert calls == [[call.id, call.name, call.arguments] for call in whole.tool_calls]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert "".join(piece.reasoning for piece in pieces) == whole.reasoning
        self.pieces = pieces
        return whole

    def can_say(self, reply, **options):
        try:
            self.say(reply, **options)
        except RefusedError:
            return False
        return not self._left
