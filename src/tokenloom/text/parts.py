"""What a tokenizer's files hold, whatever their format."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenloom.text.codec import Codec
from tokenloom.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenizerParts:
    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]  # by their names in a chat template
    end_ids: frozenset[int]
    templates: tuple[str | None, str | None]  # the default one, and the one for requests with tools

    def codec(self, template: str | None = None) -> Codec:
        """`template` replaces both of the files' own."""
        default, for_tools = (template, None) if template else self.templates
        return Codec(self.vocabulary, self.special_tokens, default, self.end_ids, for_tools)
