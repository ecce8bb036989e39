"""Fill in the middle: prompts that ask a model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.errors import ArgumentError
from tokenloom.text.codec import Codec


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_MARKERS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    _Markers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Markers("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
_REPOSITORIES = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILES = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model's config may name only the end of a turn.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "\u2581<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>")


def _ids(codec: Codec, tokens: Sequence[str | None]) -> list[int]:
    return [id for token in tokens if token and (id := codec.token_to_id(token)) is not None]


def _markers_of(codec: Codec) -> _Markers | None:
    return next((each for each in _MARKERS if all(_ids(codec, [token]) for token in each[:3] if token)), None)


def can_infill(codec: Codec) -> bool:
    return _markers_of(codec) is not None


@dataclass(frozen=True)
class Gap:
    """A place in a file. `files` are others of its project, each a name and a text."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()

    def encode(
        self, codec: Codec, vocab_size: int, limit: int, add_bos: bool, parse_special: bool
    ) -> tuple[list[int], set[int]]:
        """Returns the prompt, and the tokens that end the middle beside the model's own."""
        if not (markers := _markers_of(codec)):
            raise ArgumentError(
                "<opt:suffix> needs a model whose vocabulary has fill-in-the-middle tokens, such as Qwen2.5-Coder"
            )

        def following(text: str) -> list[int]:
            return codec.encode_continuation(text, vocab_size, limit, parse_special)

        start, prefix = codec.encode("", vocab_size, add_bos=add_bos), self.prefix
        if self.files and (separator := _ids(codec, _FILES)[:1]):
            start += [*repository, *following("project\n")] if (repository := _ids(codec, _REPOSITORIES)[:1]) else []
            for name, text in (*self.files, ("current", "")):
                start += separator + following(f"{name}\n{text}")
        else:
            prefix = "".join(f"{text}\n\n" for _, text in self.files) + prefix
        quoted = None if parse_special else range(len(prefix))
        before = _ids(codec, [markers.prefix])
        before += codec.encode(prefix, vocab_size, add_bos=False, quoted=quoted, limit=limit)
        after = _ids(codec, [markers.suffix]) + following(self.suffix)
        ends = _ids(codec, (*markers[:3], *_REPOSITORIES, *_FILES, *_ENDS))
        ids = [*start, *(after + before if markers.suffix_first else before + after), *_ids(codec, [markers.middle])]
        return ids, {id for id in ends if id < vocab_size}
