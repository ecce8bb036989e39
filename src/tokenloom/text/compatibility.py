"""Refuses a tokenizer that plainly belongs to another model."""

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.text import tiktoken_file
from tokenloom.text.codec import Codec

_SPARE_TOKENS = 8  # a tokenizer often has a padding token or two that its model never learned


def _misfit(checkpoint: Checkpoint, codec: Codec, vocab_size: int) -> str | None:
    """Says why a tokenizer cannot be the model's, or returns None.

    These are no signs: a smaller tokenizer, since embeddings are padded; special tokens that the model lacks, since a
    prompt with one is refused; an end id that neither has, which is a default left in the config.
    """
    beyond = codec.size - vocab_size - sum(id >= vocab_size for id in codec.special_ids)
    if beyond > _SPARE_TOKENS:
        return f"has {codec.size} tokens, and the model only {vocab_size}"
    end = codec.special_tokens.get("eos_token")
    if end is not None and (id := codec.token_to_id(end)) is not None and id >= vocab_size:
        return f"ends a text with {end[:80]!r}, the id {id}, and the model has only {vocab_size} tokens"
    first_end = min((id for id in checkpoint.end_ids if 0 <= id < vocab_size), default=-1)
    if first_end >= codec.size and vocab_size > codec.size + _SPARE_TOKENS:
        return f"has only {codec.size} tokens, and the model's eos_token_id is {first_end}"
    is_llama3 = codec.special_tokens.get("bos_token") == tiktoken_file.BOS
    if is_llama3 and checkpoint.config.path.name == names.PARAMS and codec.size < vocab_size:
        return f"has {codec.size} tokens, and the model {vocab_size}"  # its special ids follow its last line
    return None


def check_tokenizer_fits(checkpoint: Checkpoint, codec: Codec, vocab_size: int) -> None:
    if problem := _misfit(checkpoint, codec, vocab_size):
        raise CheckpointError(
            f"The tokenizer for {checkpoint.config.path} {problem}. They may belong to different models, or the "
            "tokenizer may be cut off. Copy in the tokenizer that the model was trained with"
        )


def check_vocabulary(other: Codec, other_size: int, own: Codec, own_size: int) -> None:
    """Refuses a second model whose ids mean other tokens. The sizes are the models'; any of the four may be padded."""
    advice = "Choose one with the same tokenizer"
    if other.size != own.size and other_size != own_size:
        raise ArgumentError(f"Its vocabulary has {other.size} tokens, and the model's {own.size}. {advice}")
    for id in range(min(other.size, own.size)):
        if other.id_to_token(id) != own.id_to_token(id) and other.bytes[id] != own.bytes[id]:
            raise ArgumentError(
                f"Its vocabulary differs: token {id} is {other.id_to_token(id)!r} there, and "
                f"{own.id_to_token(id)!r} in the model. {advice}"
            )
