"""Llama 3's tokenizer.model: on each line, a token's bytes in base64 and its rank."""

import binascii
import codecs
import re
import reprlib
from pathlib import Path

from tokenloom.text import byte_level
from tokenloom.text.file_errors import refuse_damaged
from tokenloom.text.pretokenizers import PRETOKENIZERS
from tokenloom.text.vocabulary import Segmenter

BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
END_TOKENS = (EOS, "<|eom_id|>", "<|eot_id|>")

_SPECIAL_COUNT = 256
_NAMED = {
    0: BOS,
    1: EOS,
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}
_LINE = re.compile(rb"((?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]{2}) ([0-9]{1,9})\s*")


def is_tiktoken(data: bytes) -> bool:
    return _LINE.match(data.removeprefix(codecs.BOM_UTF8).lstrip()) is not None


def special_tokens(first_id: int) -> dict[int, str]:
    """Returns the special tokens whose ids follow the file's own, under Llama 3.1's names."""
    reserved = (f"<|reserved_special_token_{i}|>" for i in range(_SPECIAL_COUNT))
    return {first_id + i: _NAMED.get(i) or next(reserved) for i in range(_SPECIAL_COUNT)}


def read_tiktoken(data: bytes, path: Path) -> tuple[dict[int, str], Segmenter]:
    tokens: dict[int, str] = {}
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if match := _LINE.fullmatch(line):
            try:
                tokens[len(tokens)] = byte_level.to_token(binascii.a2b_base64(match[1], strict_mode=True))
            except binascii.Error as error:
                refuse_damaged(path, f"line {number}: {error}")
            if int(match[2]) != len(tokens) - 1:
                refuse_damaged(path, f"line {number} has the rank {int(match[2])} where {len(tokens) - 1} is due")
        elif line.strip():
            refuse_damaged(path, f"line {number} is {reprlib.repr(line)}, not base64 and a rank")
    ids = {token: id for id, token in tokens.items()}
    if len(ids) < len(tokens):
        refuse_damaged(path, "it lists a token twice")
    if missing := [byte for byte in range(256) if byte_level.to_token(bytes([byte])) not in ids]:
        refuse_damaged(path, f"it has no token for the byte {missing[0]}")
    # Any two tokens may merge into a third, with its rank.
    return tokens, byte_level.segmenter(ids, lambda left, right: ids.get(left + right), PRETOKENIZERS["llama-bpe"])
