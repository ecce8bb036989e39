"""The body readers, for batch files."""

from tokenloom.api.openai.chat import read_chat
from tokenloom.api.openai.completions import read_completion
from tokenloom.api.openai.responses import read_response

__all__ = ["read_chat", "read_completion", "read_response"]
