"""OpenAI's API, a module for each endpoint. The server mounts `routes.OPENAI`, and batch jobs call the readers."""
