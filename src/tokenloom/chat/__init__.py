"""From a conversation to a prompt: checking it, fitting it to the chat template, and keeping its text as text."""
