"""The pre-tokenizers that split a text into words for byte-level BPE, under the names that GGUF gives them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts its matches out of the words that the one before left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    add_bos: bool = False  # unless the file says otherwise


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ANY_ENDING = f"(?i:{_ENDINGS})?"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_YOUTU_ASIAN = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    rf"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_DEEPSEEK_ASIAN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_letters(digits: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS + r"[\r\n]*") -> tuple[str]:
    return (f"(?i:{_ENDINGS})|{_LEAD}{letters}|{digits}|{symbols}|{_SPACES}",)


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    return (rf"{_cased_words(ending)}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)


_KIMI_WORDS = _cased_words(_ANY_ENDING, *(rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER)))


_GROUPS = {
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 granite-docling a.x-4.0": PreTokenizer((_GPT2,)),
    "modern-bert roberta-bpe": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(_by_letters(_DIGITS), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_by_letters(_DIGITS)),
    "glm4 glm5": PreTokenizer(_by_letters(_DIGITS), whole_words=True),
    "minicpm5": PreTokenizer((_DIGITS, *_by_letters(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo solar-open grok-2 f2llmv2 domyn-edge": PreTokenizer(
        _by_letters(_DIGIT)
    ),
    "ufakzeka": PreTokenizer((rf"{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}",)),
    "qwen35": PreTokenizer(_by_letters(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": PreTokenizer(_by_letters(_DIGIT, symbols=_SYMBOLS)),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer(_by_case(_DIGIT), True, True),
    "tekken-num3": PreTokenizer(_by_case(_DIGITS_FROM_THE_RIGHT), True, True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": PreTokenizer(_by_case(_DIGITS, _ANY_ENDING)),
    "youtu": PreTokenizer((_YOUTU_ASIAN, *_by_case(_DIGIT, _ANY_ENDING)), whole_words=True),
    # As Kimi's own tiktoken does it. llama.cpp does not split by case, and merges even a word that is a token.
    "kimi-k2": PreTokenizer((rf"\p{{Han}}+|{_KIMI_WORDS}|{_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}",), whole_words=True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _DEEPSEEK_ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(
        (
            _DIGITS,
            _HAN_AND_KANA,
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
PRETOKENIZERS = {name: split for names, split in _GROUPS.items() for name in names.split()}

# Published vocabularies, each known by the CRC-32 of the thousand tokens before an id near its end.
_PUBLISHED = (
    (127_000, 0xA7113464, "llama-bpe"),
    (151_000, 0xF7D0DF8F, "qwen2"),
    (50_000, 0x13EA9D66, "gpt-2"),
    (50_000, 0x72F3362B, "gpt-2"),  # GPT-NeoX
    (49_000, 0xED9E605A, "smollm"),
    (49_000, 0xC656C250, "starcoder"),
    (49_000, 0x68CC5958, "refact"),
    (65_000, 0x72DA0E49, "falcon"),
    (31_000, 0x7F80BA88, "deepseek-coder"),
    (99_000, 0xC0574450, "deepseek-llm"),
)


def published_pretokenizer(tokens: Sequence[str]) -> PreTokenizer | None:
    """Returns the pre-tokenizer that a vocabulary was trained with, if the vocabulary is a well-known one."""
    for end, checksum, name in _PUBLISHED:
        if zlib.crc32(" ".join(tokens[end - 1000 : end]).encode(errors="replace")) == checksum:
            return PRETOKENIZERS[name]
    return None
