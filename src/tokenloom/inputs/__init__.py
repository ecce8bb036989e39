"""Checks on what users pass: arguments, JSON, text files and sizes."""
