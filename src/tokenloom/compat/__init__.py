"""Stand-ins for five inference scripts, one module each, and for what they import. docs/compat.md describes them."""

from tokenloom.compat._pretrained import AutoModelForCausalLM, BloomForCausalLM, LlamaForCausalLM, init_empty_weights
from tokenloom.compat._processors import (
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from tokenloom.compat._streamer import TextIteratorStreamer
from tokenloom.compat._tokenizer import AutoTokenizer

__all__ = [
    "AutoModelForCausalLM",
    "AutoTokenizer",
    "BloomForCausalLM",
    "LlamaForCausalLM",
    "LogitsProcessor",
    "LogitsProcessorList",
    "RepetitionPenaltyLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "TemperatureLogitsWarper",
    "TextIteratorStreamer",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "init_empty_weights",
]
