"""Asks llguidance what a grammar allows, with no model."""

from llguidance import LLMatcher, LLTokenizer


def allowed_by(grammar, texts):
    start = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar.lark), log_level=0)
    assert not start.is_error(), start.get_error()

    def fits(data):
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(list(data)) == len(data) and matcher.is_accepting()

    return {text for text in texts if fits(text.encode())}
