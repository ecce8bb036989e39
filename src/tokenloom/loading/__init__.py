"""From a source to files, from files to a placement, and from there to a running model.

`loader.load_pipeline` takes the steps in order: `options`, `sources`, `routing`, then an assembly for the back end.
"""
