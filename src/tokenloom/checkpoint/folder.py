"""The names of a model folder's small files."""

from collections.abc import Collection

from tokenloom.errors import CheckpointError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
PARAMS = "params.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # where older multimodal models keep it
TEKKEN = "tekken.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_MODEL = "tokenizer.model"
VOCAB = "vocab.json"
MERGES = "merges.txt"
ADDED_TOKENS = "added_tokens.json"
WORD_PIECES = "vocab.txt"
OTHER_TOKENIZERS = (TOKENIZER_MODEL, VOCAB, MERGES, ADDED_TOKENS, WORD_PIECES)
MODULES = "modules.json"  # this and the next three are sentence-transformers'
SENTENCE_CONFIG = "config_sentence_transformers.json"
SENTENCE_BERT = "sentence_bert_config.json"
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
PICTURE_CONFIGS = ("processor_config.json", "preprocessor_config.json")


def check_not_only_tekken(where: object, files: Collection[str]) -> None:
    if TEKKEN in files and not has_tokenizer(files):
        raise CheckpointError(
            f"{where} has its tokenizer only as {TEKKEN}, which Tokenloom does not read. Use a GGUF file of this "
            f"model, or a copy with {TOKENIZER}"
        )


def has_tokenizer(files: Collection[str]) -> bool:
    return any(name in files for name in (TOKENIZER, *OTHER_TOKENIZERS))
