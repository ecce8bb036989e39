"""The names of a model folder's small files."""

from collections.abc import Collection

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PARAMS = "params.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
OTHER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")


def has_tokenizer(files: Collection[str]) -> bool:
    return any(name in files for name in (TOKENIZER, *OTHER_TOKENIZERS))
