"""SmolVLM 2, whose text part is a Llama."""

from tokenloom.models.families import llama


class SmolVlm(llama.Llama, multimodal="smolvlm"):
    multimodal_ties_head = False
