"""Networks from other frameworks' models and checkpoints.

`builder.py` turns a framework's operations into populations and projections, for torch and for NIR alike.
`torch_reader.py` feeds it by tracing a torch module (`tracer.py`), with an adapter from `libraries/` for each library
of neurons.
"""
