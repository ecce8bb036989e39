"""BERT."""

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.errors import CheckpointError
from tokenloom.models.bert_like import BertLike, gguf_encoder


def gguf_bert(metadata: Metadata) -> ConfigFields:
    if "cls.output.weight" in metadata.tensors and "cls.weight" not in metadata.tensors:
        raise CheckpointError(
            f"{metadata.path} is a reranker that lost its pooler's layer when it was converted, so its scores would "
            "be wrong. Load the folder that it was made from"
        )
    types = metadata.tensors.get("token_types.weight")
    return gguf_encoder(metadata) | {"type_vocab_size": types.shape[0] if types else None}


class Bert(BertLike, model_type="bert", gguf="bert"):
    covers = "encoders and cross-encoders"  # RoBERTa's GGUF files are of this architecture too

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        return gguf_bert(metadata)
