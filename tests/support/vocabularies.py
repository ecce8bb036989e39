"""Tokenizer files of each kind, for toy models."""

import base64
import io
import json
from collections import Counter
from itertools import pairwise

import gguf
import sentencepiece

LLAMA3_SPECIALS = 256
TEXT = [
    "Hello world, the quick brown fox jumps over the lazy dog.",
    "A loom weaves thread into cloth; the shuttle passes between the warp and the weft, again and again.",
    "Numbers such as 1, 22, 333 and 4242 are tokens too, and so are punctuation marks!",
    "The user asks a question and the assistant answers it with several further words.",
    "We'll see that it's naïve to think a café's menu needs only plain letters.",
    "def pattern(rows):    return [row  for row in rows if row.visible]",
    "Spinning turns raw fibre into yarn, dyeing gives it colour, and finishing makes the fabric ready for market.",
    "Before breakfast, seventeen workers had quietly checked every bobbin, heddle, reed and beam of their machines.",
    *["Hello world"] * 5,
]


def write_sentencepiece(path, vocab_size, **options):
    """Trained as Llama's was: unknown 0, BOS 1, EOS 2, then the bytes. `vocab_size` can be 320 to 900."""
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
        "character_coverage": 1.0,
        "num_threads": 1,
        "minloglevel": 2,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, vocab_size=vocab_size, **settings | options
    )
    path.write_bytes(model.getvalue())


def write_tiktoken(path, vocab_size):
    """Llama 3's kind. `vocab_size` counts its 256 special ids, and can be 512 to 850. Returns the ranks."""
    assert vocab_size >= 256 + LLAMA3_SPECIALS, "the bytes and the special ids alone take 512"
    ranks = {bytes([byte]): byte for byte in range(256)}
    lines = [[bytes([byte]) for byte in line.encode()] for line in TEXT]
    while len(ranks) < vocab_size - LLAMA3_SPECIALS:
        pairs = Counter(pair for line in lines for pair in pairwise(line))
        best = max(pairs, key=lambda pair: (not pair[1].startswith(b" "), pairs[pair]))
        ranks.setdefault(b"".join(best), len(ranks))
        for line in lines:
            for i in range(len(line)):
                if tuple(line[i : i + 2]) == best:
                    line[i : i + 2] = [b"".join(best)]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    return ranks


def add_gguf_tokenizer(writer, folder):
    """Writes the folder's byte-level tokenizer.json as llama.cpp's converter would, padded to the model's size."""
    stored = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    config = json.loads((folder / "config.json").read_text()) if (folder / "config.json").exists() else {}
    entries = {id: (token, gguf.TokenType.NORMAL) for token, id in stored["model"]["vocab"].items()}
    for added in stored["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    size = max(max(entries) + 1, config.get("vocab_size", 0))
    tokens, kinds = zip(*(entries.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(size)), strict=True)
    stages = [stage["type"] for stage in stored["pre_tokenizer"].get("pretokenizers", [stored["pre_tokenizer"]])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(
        {"ByteLevel": "gpt-2", "Digits ByteLevel": "smollm", "Split ByteLevel": "bloom"}[" ".join(stages)]
    )
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in kinds])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def add_gguf_sentencepiece(writer, path):
    """Writes a SentencePiece model's pieces as llama.cpp's converter would."""
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    ids = range(model.get_piece_size())
    kinds = {"UNKNOWN": model.is_unknown, "CONTROL": model.is_control, "BYTE": model.is_byte, "NORMAL": lambda id: True}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([model.id_to_piece(id) for id in ids])
    writer.add_token_scores([model.get_score(id) for id in ids])
    writer.add_token_types([next(int(gguf.TokenType[name]) for name, has in kinds.items() if has(id)) for id in ids])


def write_gguf_vocabulary(path, add, source):
    """A GGUF file with no tensors. `add` is one of the two functions above."""
    writer = gguf.GGUFWriter(path, "llama")
    add(writer, source)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
