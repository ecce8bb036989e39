"""OpenAI's request and reply shapes, for the server and for batch files. Nothing here needs a web framework."""
