"""DistilBERT."""

from tokenloom.models.architecture import Dense
from tokenloom.models.bert_like import BertLike


class DistilBert(BertLike, model_type="distilbert"):
    covers = "encoders and cross-encoders"
    root_name, layer_prefix = "distilbert.", "transformer.layer"
    layer_names = {f"attn_{name}": f"attention.{name}_lin" for name in "qkv"} | {
        "attn_output": "attention.out_lin",
        "attn_output_norm": "sa_layer_norm",
        "ffn_up": "ffn.lin1",
        "ffn_down": "ffn.lin2",
        "layer_output_norm": "output_layer_norm",
    }

    def segments(self) -> None:
        return None

    def classifier(self) -> tuple[Dense, ...]:
        return self.two_layers("pre_classifier", "relu", "classifier")
