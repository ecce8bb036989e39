"""Tool-call conventions. To add one, write a module like `hermes.py` and list its class in `detection.py`."""
