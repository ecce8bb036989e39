"""gpt-oss."""

from tokenloom.checkpoint.gguf_families import decoder
from tokenloom.checkpoint.gguf_families.family import Family, Settings
from tokenloom.checkpoint.gguf_families.metadata import Metadata


def _gpt_oss(metadata: Metadata) -> Settings:
    return (
        decoder.decoder(metadata, "gpt_oss")
        | decoder.experts(metadata)
        | decoder.windows(metadata, period=2)
        | {"intermediate_size": metadata.count("expert_feed_forward_length")}
        | {"rope_parameters": decoder.rope(metadata, truncate=False)}
    )


FAMILIES = {
    "gpt-oss": Family(
        _gpt_oss,
        decoder.NAMES,
        decoder.LAYER_NAMES
        | decoder.expert_names("mlp.experts", "mlp.router")
        | {"post_attention_norm": "post_attention_layernorm", "attn_sinks.weight": "self_attn.sinks"},
        fused=decoder.FUSED,
    )
}
