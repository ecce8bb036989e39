"""Translates Ollama's Go templates into Jinja, so that they are sandboxed, probed and fitted like any other."""

from collections import deque

from tokenloom.chat.go_templates.lexer import UntranslatableError, pieces
from tokenloom.chat.go_templates.statements import Translator
from tokenloom.chat.go_templates.values import MACROS
from tokenloom.chat.template import MAX_SOURCE_CHARACTERS

# As in Ollama, neighbours of one role are joined. The texts of all system messages are also joined, in `chat.system`.
# Adding to a list copies it, so the messages are gathered a few at a time.
_MESSAGES = (
    "{% if add_generation_prompt and messages[-1].role == 'assistant' %}"
    "{{ raise_exception(\"Ollama's templates cannot open a turn after one of the assistant's\") }}{% endif %}"
    "{% set go = namespace() %}{% set chat = namespace(earlier=[], messages=[], system=[], calls=[]) %}"
    "{% for m in messages %}{% set before = chat.messages[-1] %}"
    "{% if m.role == 'system' %}{% set chat.system = chat.system + [m.content] %}{% endif %}"
    "{% set chat.calls = m.tool_calls or chat.calls %}"
    "{% set call = chat.calls|selectattr('id', 'eq', m.tool_call_id)|first if m.role == 'tool' else none %}"
    "{% set joins = before and before.Role == m.role != 'tool' and not before.ToolCalls %}"
    "{% set chat.messages = (chat.messages[:-1] if joins else chat.messages) + [{'Role': m.role, "
    "'Content': (before.Content ~ '\\n\\n' if joins else '') ~ (m.content or ''), "
    "'Thinking': (joins and before.Thinking) or m.thinking or '', 'ToolCalls': m.tool_calls or [], "
    "'ToolName': m.name or (call.function.name if call else ''), 'ToolCallID': m.tool_call_id or ''}] %}"
    "{% if chat.messages|length > 16 %}{% set chat.earlier = chat.earlier + chat.messages[:-1] %}"
    "{% set chat.messages = chat.messages[-1:] %}{% endif %}"
    "{% endfor %}{% set chat.messages = chat.earlier + chat.messages %}"
)
_ALL_AT_ONCE = "{{ body(chat.system|join('\\n\\n'), '', '', tools or [], true) }}"
# A template that does not read .Messages is run for each exchange.
_BY_TURNS = (
    "{% set turn = namespace(system='', user='', assistant='') %}{% for m in chat.messages %}"
    "{% if (m.Role == 'system' and (turn.user or turn.assistant)) or (m.Role == 'user' and turn.assistant) %}"
    "{{ body(turn.system, turn.user, turn.assistant, [], false) }}"
    "{% set turn.system = '' %}{% set turn.user = '' %}{% set turn.assistant = '' %}{% endif %}"
    "{% if m.Role == 'system' %}{% set turn.system = m.Content %}{% elif m.Role == 'user' %}"
    "{% set turn.user = m.Content %}{% elif m.Role == 'assistant' %}{% set turn.assistant = m.Content %}{% endif %}"
    "{% endfor %}{{ body(turn.system, turn.user, turn.assistant, [], true) }}"
)


def to_jinja(source: str, add_bos: bool) -> str:
    """Returns a Jinja template that writes what Ollama would, or raises UntranslatableError.

    Ollama leaves BOS to the tokenizer, so with `add_bos` the template writes it.
    """
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise UntranslatableError(f"more than {MAX_SOURCE_CHARACTERS} characters")
    parts = list(pieces(source))
    tokens = (token for part in parts if not isinstance(part, str) for token in part if token[0] in "$.")
    fields = {name for token in tokens for name in token.split(".")[1:]}
    by_turns = "Messages" not in fields
    if by_turns and "Response" not in fields:
        parts.append(deque([".Response"]))
    body = Translator(parts, cuts=by_turns).translate()
    thinks = "Thinking" in fields  # Ollama then turns thinking on, unless the request says otherwise
    return (
        f"{_MESSAGES}{{% set thinks = {str(thinks).lower()} %}}"
        + "".join(macro for name, macro in MACROS.items() if name in body)
        + f"{{% macro body(System, Prompt, Response, Tools, is_last) %}}{body}{{% endmacro %}}"
        + f"{{% set prompt %}}{_BY_TURNS if by_turns else _ALL_AT_ONCE}{{% endset %}}"
        + "{{ bos_token if not prompt.startswith(bos_token) }}" * add_bos
        + "{{ prompt }}"
    )
