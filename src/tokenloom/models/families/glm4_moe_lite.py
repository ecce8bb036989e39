"""GLM-4.7-Flash, which is built as DeepSeek-V3 is."""

from tokenloom.models.families.deepseek_v3 import DeepSeekV3


class Glm4MoeLite(DeepSeekV3, model_type="glm4_moe_lite", gguf="deepseek2"):
    covers = "GLM-4.7-Flash: latent attention"
    defaults = {
        **DeepSeekV3.defaults,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, index: int) -> bool:
        if (kinds := self.config.get("mlp_layer_types")) is None:
            return super().is_dense(index)
        if not isinstance(kinds, list) or len(kinds) != self.depth or kinds[index] not in ("dense", "sparse"):
            self.config.refuse("mlp_layer_types", f"a list of {self.depth} names, each 'dense' or 'sparse'")
        return bool(kinds[index] == "dense")
