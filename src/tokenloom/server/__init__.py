"""The OpenAI API over HTTP. It needs the `server` extra."""
