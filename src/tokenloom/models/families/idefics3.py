"""Idefics 3 and the first SmolVLM, whose text part is a Llama."""

from tokenloom.models.families import llama


class Idefics3(llama.Llama, multimodal="idefics3"):
    multimodal_ties_head = False
