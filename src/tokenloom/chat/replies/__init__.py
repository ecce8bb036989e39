"""Tools and thinking: how a model is told of tools, and how its reply is taken apart."""
