"""The HTTP APIs, without a web framework. Each parses a body, renders a reply, frames a stream and words an error."""
