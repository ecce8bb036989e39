"""Prepares requests, runs them and reads their results, for `Model` and every other caller."""
