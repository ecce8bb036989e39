"""An encoder's tokenizer in a GGUF file's metadata: the model "bert" is WordPiece, and "t5" is Unigram."""

from tokenloom.checkpoint.config import Config
from tokenloom.text.codec import TokenizerParts
from tokenloom.text.encoder_vocabularies import CONTINUES, unigram, word_pieces
from tokenloom.text.file_errors import blaming_file
from tokenloom.text.gguf_keys import KEY, listed, token_id
from tokenloom.text.sentence_pieces import CONTROL, NORMAL, SPACE, UNKNOWN, UNUSED, USER_DEFINED
from tokenloom.text.vocabulary import AddedToken, ListedVocabulary

# The names in Transformers and in GGUF, misspelling included, and the usual ids in BERT's and XLM-RoBERTa's.
_NAMED = {
    "cls_token": (("cls", "bos"), 101, 0),
    "sep_token": (("seperator", "eos"), 102, 2),
    "unk_token": (("unknown",), 100, 3),
}


def _as_word_piece(token: str, kind: int) -> str:
    """The converter marks the start of a word, where WordPiece marks the rest."""
    if token.startswith(SPACE) and len(token) > 1:
        return token[1:]
    return token if kind != NORMAL or (token.startswith("[") and token.endswith("]")) else CONTINUES + token


def parts_of_encoder(metadata: Config, is_bert: bool) -> TokenizerParts:
    tokens = listed(metadata, "tokens", {str}, "a list of strings")
    size, named = len(tokens), dict[str, int]()
    kinds = listed(metadata, "token_type", {int}, f"{size} integers", [NORMAL] * size)
    for name, (keys, *usual) in _NAMED.items():
        stated = (token_id(metadata, key, size, None) for key in keys)
        if (id := next((id for id in stated if id is not None), usual[not is_bert])) >= size:
            metadata.refuse(f"{KEY}{keys[0]}_token_id", "a token id")
        named[name], kinds[id] = id, CONTROL

    def flag(name: str, default: bool) -> bool:
        return metadata.flag(KEY + name, default=default)

    if is_bert:
        tokens = list(map(_as_word_piece, tokens, kinds))
        lower_case, ids = flag("normalizer.lowercase", True), {token: id for id, token in enumerate(tokens)}
        accents = flag("normalizer.strip_accents", lower_case)
        with blaming_file(metadata.path):
            segmenter = word_pieces(ids, tokens[named["unk_token"]], lower_case, accents)
    else:
        scores = listed(metadata, "scores", {int, float}, f"{size} numbers", [0.0] * size)
        charsmap = listed(metadata, "precompiled_charsmap", {int}, "bytes", [])
        space, tidy = flag("add_space_prefix", True), flag("remove_extra_whitespaces", False)
        with blaming_file(metadata.path):
            pieces, compiled = list(zip(tokens, scores, strict=True)), bytes(byte & 255 for byte in charsmap)
            segmenter = unigram(pieces, named["unk_token"], compiled, space, tidy)
    added = {
        id: AddedToken(tokens[id], special=kind != USER_DEFINED)
        for id, kind in enumerate(kinds)
        if kind in (CONTROL, UNKNOWN, USER_DEFINED)
    }
    silent = frozenset(id for id, kind in enumerate(kinds) if kind == UNUSED)
    around = [named["cls_token"]], [named["sep_token"]]
    vocabulary = ListedVocabulary(dict(enumerate(tokens)), added, segmenter, around, silent)
    return TokenizerParts(vocabulary, {name: tokens[id] for name, id in named.items()}, frozenset(), (None, None))
