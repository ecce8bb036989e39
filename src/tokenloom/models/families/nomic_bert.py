"""Nomic's BERT, under the config fields of its own code or of Transformers."""

from dataclasses import replace

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, Mlp
from tokenloom.models.bert_like import BertLike, gguf_encoder
from tokenloom.models.rope_config import read_rotary


class NomicBert(BertLike, model_type="nomic_bert", gguf="nomic-bert"):
    covers = "encoders with RoPE and a gated MLP, without experts"
    defaults = {"max_position_embeddings": 2048, "layer_norm_eps": 1e-12}
    implemented = {
        **BertLike.implemented,
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), (False,)),
        "activation_function": ("swiglu",),
        "moe_every_n_layers": (0,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_scale_base": (),
    }
    root_name, layer_prefix = "nomic_bert.", "encoder.layers"
    tensor_names = {**BertLike.tensor_names, "token_embd_norm": "emb_ln"}
    layer_names = {
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_up": "mlp.fc11",
        "ffn_gate": "mlp.fc12",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    }

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config = gguf_encoder(metadata)
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            metadata.require(name, config["hidden_size"] // config["num_attention_heads"], "the head size")
        return config | {"rope_parameters": metadata.rope()}

    def model(self) -> Architecture:
        """Its own code rescales RoPE by each text's length, but only past the length that it was trained on."""
        model = super().model()
        return replace(model, context_length=self.config.count("max_trained_positions", default=model.context_length))

    def positions(self) -> None:
        return None

    def attention(self, name: str) -> Attention:
        config = self.config.with_defaults({"rope_theta": self.config.number("rotary_emb_base", default=1000, low=1)})
        qkv = self.linear(name, "attn_qkv", 3 * self.width, self.width, bias=False)
        attention = self.both_ways((qkv,), self.linear(name, "attn_output", self.width, self.width, bias=False))
        return replace(attention, rotary=read_rotary(config, self.head_dim, config.count("max_position_embeddings")))

    def mlp(self, name: str) -> Mlp:
        up, gate = (self.linear(name, part, self.inner, self.width, bias=False) for part in ("ffn_up", "ffn_gate"))
        down = self.linear(name, "ffn_down", self.width, self.inner, bias=False)
        return Mlp(up, down, parts.activation(self.config, "hidden_act", "silu"), gate)
