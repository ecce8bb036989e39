"""From a source to files, from files to a placement, and from there to a running model."""
