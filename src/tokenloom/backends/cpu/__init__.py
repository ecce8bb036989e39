"""The native back end: the forward pass recorded once as a program, then one native call per step."""
