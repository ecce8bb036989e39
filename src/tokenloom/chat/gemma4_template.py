"""Gemma 4's prompt for chats without tools, for the files that carry no template, as Ollama's do not."""

_TURNS = (
    "{{ bos_token }}{% set has_system = messages[0].role in ('system', 'developer') %}"
    "{% if has_system or enable_thinking %}{{ '<|turn>system\\n' }}{{ '<|think|>\\n' if enable_thinking }}"
    "{{ messages[0].content|trim if has_system }}{{ '<turn|>\\n' }}{% endif %}"
    "{% set turns = messages[1 if has_system else 0:]|rejectattr('role', 'eq', 'tool')|list %}"
    "{% for m in turns %}{% if m.role == 'assistant' %}"
    "{{ '<|turn>model\\n' if loop.first or loop.previtem.role != m.role }}"
    "{% filter trim %}{% for part in m.content.split('<channel|>') %}{{ part.partition('<|channel>')[0] }}{% endfor %}"
    "{% endfilter %}{{ '<turn|>\\n' if loop.last or loop.nextitem.role != m.role }}"
    "{% else %}{{ '<|turn>' ~ m.role ~ '\\n' ~ m.content|trim ~ '<turn|>\\n' }}{% endif %}{% endfor %}"
    "{{ '<|turn>model\\n' if add_generation_prompt }}"
)
_NO_THOUGHT = "{{ '<|channel>thought\\n<channel|>' if add_generation_prompt and not enable_thinking }}"


def gemma4_template(is_small: bool) -> str:
    """The small models are those with per-layer embeddings. The others are shown an empty thought to skip thinking."""
    return _TURNS if is_small else _TURNS + _NO_THOUGHT
