"""The tokenizer and chat template in a GGUF file's metadata, read as llama.cpp reads them."""

import re
import reprlib
from collections.abc import Mapping

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.ollama.tokenizers import with_usual_tokenizer
from tokenloom.errors import CheckpointError
from tokenloom.text import byte_level, sentence_pieces
from tokenloom.text.codec import TokenizerParts
from tokenloom.text.file_errors import refuse_damaged
from tokenloom.text.gguf_keys import KEY, listed, token_id
from tokenloom.text.pretokenizers import PRETOKENIZERS, PreTokenizer, published_pretokenizer
from tokenloom.text.sentence_pieces import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from tokenloom.text.vocabulary import NOT_UNICODE, AddedToken, ListedVocabulary

TEMPLATE = "tokenizer.chat_template"
_UNDEFINED = 0
_MAX_FLOAT32 = 3.4028234663852886e38

# Each special token's name in a chat template, and its name in the file, misspelling included.
NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_NORMALIZERS = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "precompiled_charsmap")
_LLAMA_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Files often name only one of their end tokens, so the rest are known by their text.
END_TEXTS = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot|>", "<|eot_id|>"),
    *("<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)


def _around(metadata: Config, name: str, id: int | None, default: bool, always: bool = False) -> list[int]:
    if not always and not metadata.flag(f"{KEY}add_{name}_token", default=default and id is not None):
        return []
    if id is None:
        metadata.refuse(f"{KEY}{name}_token_id", f"a token id, since add_{name}_token is set")
    return [id]


def _split(metadata: Config, tokens: list[str]) -> PreTokenizer:
    """Finds the pre-tokenizer. Old files name none, and converters write "default" for one that they do not know."""
    key = KEY + "pre"
    if metadata.get(key) in (None, "", "default"):
        if published := published_pretokenizer(tokens):
            return published
        raise CheckpointError(
            f"{metadata.path} does not name its pre-tokenizer ({key}), and its vocabulary is not one that Tokenloom "
            "knows, so text would be split unlike in training. Convert the model again with a newer llama.cpp"
        )
    return PRETOKENIZERS[metadata.choice(key, among=PRETOKENIZERS)]


def _ranks(metadata: Config, ids: Mapping[str, int]) -> byte_level.Rank:
    return byte_level.rank_merges(listed(metadata, "merges", {str}, "a list of strings"), ids, metadata.path)


def _ends_by_text(ids: Mapping[str, int], kinds: list[int]) -> set[int]:
    found = {text for text in END_TEXTS if text in ids}
    if "</s>" in found and kinds[ids["</s>"]] in (NORMAL, USER_DEFINED):
        found.remove("</s>")  # an HTML tag, in Qwen's vocabulary and Gemma's
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        found.discard("<|end|>")  # with these, it ends one message of a longer reply
    return {ids[text] for text in found}


def _ids_of(kinds: list[int], wanted: set[int]) -> list[int]:
    return [id for id, kind in enumerate(kinds) if kind in wanted]


def _added_tokens(metadata: Config, tokens: list[str], kinds: list[int]) -> dict[int, AddedToken]:
    # Phi-3's role tokens take the whitespace after them. GGUF has no field for that, so the name has to tell.
    strips = re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE) is not None
    return {
        id: AddedToken(
            tokens[id], kinds[id] != USER_DEFINED, rstrip=strips and tokens[id] not in ("<unk>", "<s>", "<|endoftext|>")
        )
        for id in _ids_of(kinds, {UNKNOWN, CONTROL, USER_DEFINED})
        if not NOT_UNICODE.search(tokens[id])
    }


def _template(metadata: Config, key: str) -> str | None:
    stored = metadata.get(key)
    if stored is not None and not isinstance(stored, str):
        metadata.refuse(key, "text")
    return stored


def _check_normalizers(metadata: Config, model: str) -> None:
    for name in (*_NORMALIZERS, *["normalizer.nfc"] * (model == "gemma4")):
        if metadata.get(KEY + name):
            metadata.refuse(KEY + name, "absent: Tokenloom does not implement it for this kind of tokenizer")


def _leading_space(metadata: Config, model: str) -> str:
    """Says when a space is put before a text. As in a folder, a stated `add_space_prefix` overrides the scheme."""
    schemes = ("always", "first", "never") if model == "llama" else ("never",)
    scheme = metadata.choice(KEY + "metaspace.prepend_scheme", among=schemes, default=schemes[0])
    if model != "llama" or not metadata.flag(KEY + "add_space_prefix", default=scheme != "never"):
        return "never"
    return "first" if scheme == "first" else "always"


def parts_from_gguf(metadata: Config) -> TokenizerParts:
    metadata = with_usual_tokenizer(metadata)
    model = metadata.choice(KEY + "model", among=("llama", "gpt2", "gemma4", "bert", "t5"))
    if model in ("bert", "t5"):
        from tokenloom.text.encoder_gguf import parts_of_encoder

        return parts_of_encoder(metadata, is_bert=model == "bert")
    _check_normalizers(metadata, model)
    space, nfc = _leading_space(metadata, model), metadata.flag(KEY + "normalizer.nfc", default=False)
    is_llama = model == "llama"
    tokens = listed(metadata, "tokens", {str}, "a list of strings")
    size = len(tokens)
    if not size:
        metadata.refuse(KEY + "tokens", "a list of strings")
    kinds = listed(metadata, "token_type", {int}, f"{size} integers", [NORMAL] * size)
    if not _UNDEFINED <= min(kinds) <= max(kinds) <= BYTE:
        metadata.refuse(KEY + "token_type", f"{size} integers from {_UNDEFINED} to {BYTE}")
    ids = dict(zip(tokens, range(size), strict=True))
    ids.pop("", None)
    if len(ids) + tokens.count("") < size:
        twice = next(token for id, token in enumerate(tokens) if token and ids[token] != id)
        refuse_damaged(metadata.path, f"it lists the token {reprlib.repr(twice)} twice")

    defaults = _LLAMA_IDS if is_llama else {}
    named = {name: token_id(metadata, name, size, defaults.get(name)) for name in (*NAMED.values(), *_END_KEYS)}
    ends_by_text = _ends_by_text(ids, kinds)
    for end in ends_by_text:
        kinds[end] = CONTROL

    if is_llama:
        scores = listed(metadata, "scores", {int, float}, f"{size} numbers", [0.0] * size)
        if not all(abs(score) <= _MAX_FLOAT32 for score in scores):
            metadata.refuse(KEY + "scores", "finite")
        segmenter = sentence_pieces.scored_segmenter(ids, scores, named["unknown"], metadata.path, space=space, nfc=nfc)
        add_bos = True
    elif model == "gemma4":
        segmenter, add_bos = sentence_pieces.merged_segmenter(ids, _ranks(metadata, ids)), True
    else:
        split, rank = _split(metadata, tokens), _ranks(metadata, ids)
        segmenter, add_bos = byte_level.segmenter(ids, rank, split, nfc=nfc), split.add_bos

    added, silent = _added_tokens(metadata, tokens, kinds), frozenset(_ids_of(kinds, {_UNDEFINED, UNUSED}))
    before = _around(metadata, "bos", named["bos"], add_bos, always=model == "gemma4")  # early files say false
    after = _around(metadata, "eos", named["eos"], False)
    if not after and metadata.flag(KEY + "add_sep_token", default=False):
        after = _around(metadata, "sep", named["seperator"], True)
    vocabulary = ListedVocabulary(dict(enumerate(tokens)), added, segmenter, (before, after), silent)
    special_tokens = {f"{name}_token": tokens[id] for name, key in NAMED.items() if (id := named[key]) is not None}
    end_ids = ends_by_text | {id for name in _END_KEYS if (id := named[name]) is not None}
    end_ids |= {id for id in metadata.token_ids(KEY + "eos_token_ids") if 0 <= id < size}  # as Ollama lists them
    templates = _template(metadata, TEMPLATE), _template(metadata, f"{TEMPLATE}.tool_use")
    return TokenizerParts(vocabulary, special_tokens, frozenset(end_ids), templates)
