"""The HTTP APIs. Each parses a body, renders a reply, frames a stream and words an error."""
