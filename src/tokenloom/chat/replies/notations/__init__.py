"""The ways to write one call's name and arguments: in JSON, as in Python, or between tags."""
