"""/tokenize and /detokenize."""

from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import ServedModel
from tokenloom.api.openai.messages import read_messages
from tokenloom.api.openai.options import read_template_options
from tokenloom.api.openai.tools import read_tools
from tokenloom.inputs import checks
from tokenloom.tokenizer import Tokenizer


def tokenize(served: ServedModel, fields: Fields) -> dict[str, Any]:
    text = fields.get("prompt", checks.text)
    if (text is None) == (fields.get("messages") is None):
        fields.refuse("prompt", "or messages is required, but not both")
    prompt: Any = read_messages(fields) if text is None else text
    options: dict[str, Any] = {
        "template_args": read_template_options(fields, served.pipeline.codec).get("template_args"),
        "add_special_tokens": fields.get("add_special_tokens", checks.boolean),
        "parse_special_tokens": fields.get("parse_special_tokens", checks.boolean),
        "tools": read_tools(fields).get("tools"),
    }
    fields.finish()
    ids = Tokenizer(served.pipeline.encoder).encode(prompt, **options)
    return {"tokens": ids, "count": len(ids)}


def detokenize(served: ServedModel, fields: Fields) -> dict[str, Any]:
    ids = fields.need("tokens", checks.token_ids, served.model.info.vocab_size)
    skip = fields.flag("skip_special_tokens")
    fields.finish()
    return {"prompt": Tokenizer(served.pipeline.encoder).decode(ids, skip_special_tokens=skip)}
