"""Requests, scheduling and cache bookkeeping. Decisions only: the tensors belong to the back end."""
