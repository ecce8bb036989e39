"""Tool-call conventions. Most are learnt from the chat template. `detection.py` lists those that need a module."""
