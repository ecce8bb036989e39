"""Serves the APIs and the page over HTTP. It needs the `server` extra."""
