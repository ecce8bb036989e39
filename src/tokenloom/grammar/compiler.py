"""Compiles grammars against one model's vocabulary."""

import re
import threading
from collections.abc import Collection, Set
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenloom.errors import ArgumentError, GenerationError, TokenloomError, mention
from tokenloom.grammar.constraint import Constraint, lexer_failed, reason
from tokenloom.grammar.cost_check import check_cost
from tokenloom.grammar.grammars import Grammar
from tokenloom.grammar.json_grammar import DISTINCT
from tokenloom.grammar.unique_items import TokenIndex, UniquenessFilter
from tokenloom.text.codec import Codec

_REMEMBERED = 16
_PLACE_IN_LARK = re.compile(r"^at \d+\(\d+\): | \d+ \| start: .*")  # no help where the user wrote a schema or a pattern
_PLAIN_REASONS = {
    "NoExtensionBias": "no reply can fit it",
    "; ff_tokens)": "it forces text with no end, or too much of it",
}


class _MatcherVocabulary:
    """A vocabulary for llguidance. Its end token is one past the model's, since each request has its own."""

    bos_token_id = None

    def __init__(self, codec: Codec, size: int, end_ids: Set[int]) -> None:
        self._codec = codec
        self._special = {id for id in (*codec.special_ids, *end_ids) if id < size}
        self.tokens = [codec.bytes[id] for id in range(size)] + [b"<the end>"]
        self.eos_token_id = size
        self.special_token_ids = [*self._special, size]
        self._of_byte = {
            data[0]: id for id, data in enumerate(self.tokens) if len(data) == 1 and id not in self._special
        }

    def __call__(self, data: bytes) -> list[int]:
        """Encodes forced text as the model saw it in training, or byte by byte if that would change the text."""
        try:
            ids = self._codec.encode_continuation(data.decode(), self.eos_token_id)
            if self._special.isdisjoint(ids) and b"".join(self.tokens[id] for id in ids) == data:
                return ids
        except (TokenloomError, UnicodeDecodeError):
            pass
        return [self._of_byte[byte] for byte in data] if set(data) <= self._of_byte.keys() else []


def _compile(tokenizer: LLTokenizer, grammar: Grammar) -> LLMatcher:
    check_cost(grammar.option, grammar.lark)
    limits = LLParserLimits(verbose_errors=False)
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar.lark), log_level=0, limits=limits)


def _explained(problem: str, grammar: Grammar) -> str:
    if plain := next((plain for sign, plain in _PLAIN_REASONS.items() if sign in problem), None):
        return plain
    return problem if grammar.option == "grammar" else _PLACE_IN_LARK.sub("", problem)


class Compiler:
    """Starts a constraint for each reply, and caches recently compiled grammars. Any thread may use it."""

    def __init__(self, codec: Codec, vocab_size: int, end_ids: Set[int]) -> None:
        self._vocabulary = vocabulary = _MatcherVocabulary(codec, vocab_size, end_ids)
        tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
        self.index = TokenIndex(vocabulary.tokens)
        self._compile = partial(_compile, tokenizer)
        self._compiled = lru_cache(_REMEMBERED)(self._compile)
        self._copying = threading.Lock()

    def start(self, grammar: Grammar, end_ids: Collection[int], banned: Set[int], alone: bool = False) -> Constraint:
        compiled = self._compile(grammar) if alone else self._compiled(grammar)
        start_alone = None if alone else partial(self.start, grammar, end_ids, banned, True)
        with self._copying:
            matcher = compiled.deep_copy()
        try:
            if not matcher.is_error():
                uniqueness = UniquenessFilter(matcher, self.index) if DISTINCT in grammar.lark else None
                written = self._vocabulary(grammar.written.encode()) if grammar.written else []
                fits = matcher.validate_tokens(written) == len(written) and matcher.consume_tokens(written)
                return Constraint(matcher, end_ids, banned, uniqueness, written if fits else (), start_alone)
        except GenerationError:
            pass
        if start_alone and lexer_failed(matcher):
            self._compiled.cache_clear()
            return start_alone()
        raise ArgumentError(f"{mention(grammar.option)} cannot be used: {_explained(reason(matcher), grammar)}")
