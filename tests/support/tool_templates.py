"""A chat template for each convention of tool calls, and a tool to call."""

import transformers

from support.actors import ASK, Actor, write_model

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"),
    *("<channel|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
ENDS = ["<|call|>", "<|return|>", "<|tool_response>", "<|im_end|>", "<turn|>"]
SIZE = {"type": "object", "properties": {"h": {"type": "number"}, "w": {"type": "integer"}}, "required": ["w"]}
PROPERTIES = {
    "code": {"type": "string", "minLength": 1, "maxLength": 12},
    "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "fine": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string", "maxLength": 30}, {"type": "null"}]},
    "size": {"$ref": "#/$defs/Size"},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["code", "count"],
    "$defs": {"Size": SIZE | {"additionalProperties": False}},
}
TOOLS = [{"name": "cut", "description": "Cuts", "parameters": SCHEMA}, {"name": "wait"}]
INLINED = TOOLS[0] | {  # as templates are shown it
    "parameters": {
        "type": "object",
        "properties": PROPERTIES | {"size": SCHEMA["$defs"]["Size"]},
        "required": ["code", "count"],
    }
}


def with_calls(calls, ending=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}{{ m.tool_call_id }}</s>{% endfor %}{# </think> #}<go>" + ending
    )


def each_call(text):
    text = text.replace("NAME", "{{ c.function.name }}").replace("JSON", "{{ c.function.arguments | tojson }}")
    return "{% for c in m.tool_calls %}" + text + "{% endfor %}"


NINE = "{{ raise_exception('nine') if c.id | length != 9 }}"
JSON_TEMPLATES = {
    "hermes": with_calls(each_call('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>')),
    "llama": with_calls(each_call('{"name": "NAME", "parameters": JSON}')),
    "list": with_calls("[TOOL_CALLS][" + each_call(NINE + '{"name": "NAME", "arguments": JSON}') + "]"),
    "args": with_calls(each_call("[TOOL_CALLS]NAME[ARGS]{{ c.function.arguments }}")),
    "ids": with_calls(each_call(NINE + "[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON")),
}
_ITEMS = "{% for k, v in c.function.arguments | items %}"
_BARE, _COMMA = "{{ v if v is string else v | tojson }}", "{{ ', ' if not loop.first }}"
LEARNT = {  # as LFM2, GLM, Kimi and DeepSeek V3.2 write calls
    "python": with_calls(
        "<|calls|>["
        + each_call(_COMMA + "NAME(" + _ITEMS + _COMMA + "{{ k }}={{ v | tojson }}{% endfor %})")
        + "]<|done|>"
    ),
    "pairs": with_calls(
        each_call("<tool_call>NAME" + _ITEMS + "<k>{{ k }}</k><v>" + _BARE + "</v>{% endfor %}</tool_call>")
    ),
    "indexed": with_calls(
        "<|calls|>" + each_call("<|one|>functions.NAME:{{ loop.index0 }}<|is|>JSON<|on|>") + "<|done|>"
    ),
    "typed": with_calls(
        "<:M:calls>\n"
        + each_call(
            '<:M:call name="NAME">\n' + _ITEMS + '<:M:p name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + _BARE + "</:M:p>\n{% endfor %}</:M:call>\n"
        )
        + "</:M:calls>"
    ),
}  # fmt: skip
LEARNT_MARKERS = ["<|calls|>", "<|done|>", "<k>", "</k>", "<v>", "</v>", "<|one|>", "<|is|>", "<|on|>", ":M:"]
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}<go>"


def _template(assistant, ending="", macros=""):
    return (
        macros + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}" + assistant + "{% else %}:{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant" + ending + "{% endif %}"
    )


_EACH = "{% for f in m.tool_calls | default([]) | map(attribute='function') %}"
OWN = {
    "qwen": _template(
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}" + _EACH + "{{ '\n' if not loop.first }}"
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
        "<|im_end|>",
        "<think>\n",
    ),
    "gemma": _template(
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}{{ m.content }}"
        + _EACH
        + "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>{% endfor %}<|tool_response>",
        macros='{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
        "{% for k in v | sort %}{{ ',' if not loop.first }}{{ k }}:{{ show(v[k]) }}{% endfor %}}"
        "{% elif v is sequence %}"
        "[{% for x in v %}{{ ',' if not loop.first }}{{ show(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}"
        "{% endmacro %}",
    ),
    "oss": _template(
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        + _EACH
        + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|return|>{% endfor %}"
    ),
}
REAL = {"qwen": "Qwen3.5-4B", "gemma": "google-gemma-4-31B-it", "oss": "openai-gpt-oss-120b"}


def write_marked_model(path, markers_are_special):
    return write_model(path, dict.fromkeys(ENDS + MARKERS * markers_are_special, True))


class Speaker(Actor):
    """Says what its template writes, as transformers renders it."""

    def __init__(self, folder, family, text):
        super().__init__(folder, text)
        self.family, self._text = family, text
        self._theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def render(self, messages, prompt=False):
        tools = [{"type": "function", "function": INLINED}]
        options = {"chat_template": self._text, "tokenize": False, "add_generation_prompt": prompt}
        return self._theirs.apply_chat_template(messages, tools=tools, enable_thinking=True, **options)

    def written(self, *calls, content=""):
        """The reply, without the token that ends it."""
        whole, before = self.render([*ASK, turn(*calls, content=content)]), self.render(ASK, prompt=True)
        assert whole.startswith(before)
        reply = whole.removeprefix(before)
        return reply[: min(reply.index(end) for end in ENDS if end in reply)]


def turn(*calls, content=""):
    listed = [
        {"id": f"id{i}", "type": "function", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "reasoning_content": "Hm, so.", "thinking": "Hm, so."}
    return message | ({"tool_calls": listed} if calls else {})
