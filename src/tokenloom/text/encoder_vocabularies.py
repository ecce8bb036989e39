"""The encoders' kinds of vocabulary, where no tokenizer.json describes them: WordPiece and Unigram."""

from collections.abc import Mapping, Sequence

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from tokenloom.text.sentence_pieces import SPACE, spell
from tokenloom.text.vocabulary import Segmenter

CONTINUES = "##"


def _encoding(inner: tokenizers.Tokenizer, text: str) -> list[int]:
    return list(inner.encode(text, add_special_tokens=False).ids)


def word_pieces(
    ids: Mapping[str, int], unknown: str, lower_case: bool, strip_accents: bool | None, split_han: bool = True
) -> Segmenter:
    inner = tokenizers.Tokenizer(models.WordPiece(dict(ids), unk_token=unknown))
    inner.normalizer = normalizers.BertNormalizer(True, split_han, strip_accents, lower_case)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def spell_piece(piece: str) -> bytes:
        return (piece.removeprefix(CONTINUES) if piece.startswith(CONTINUES) else f" {piece}").encode()

    return Segmenter(lambda text, first: _encoding(inner, text), spell_piece, adds_space=True)


def unigram(
    pieces: Sequence[tuple[str, float]], unknown: int, charsmap: bytes, add_space: bool, tidy: bool
) -> Segmenter:
    """`charsmap` is SentencePiece's compiled normaliser. To `tidy` is to drop spaces at the ends and in runs."""
    inner = tokenizers.Tokenizer(models.Unigram(list(pieces), unknown))
    spaces = [normalizers.Replace(tokenizers.Regex(" {2,}"), " "), normalizers.Strip()] if tidy else []
    inner.normalizer = normalizers.Sequence([*([normalizers.Precompiled(charsmap)] if charsmap else []), *spaces])
    inner.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if add_space else "never")
    return Segmenter(lambda text, first: _encoding(inner, text), spell, adds_space=add_space)
