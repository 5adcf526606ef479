"""Experiments on a culture of neurons, through a rig from `spikerig.targets.mea`. See `docs/mea.md`.

`experiments` uses the culture as a logic gate, or as a *pool*: a reservoir that turns a table's rows into features.
`loop` closes a loop between the culture and a network, and `protocols` is for a lab's own experiments.
All run in a `session`, which writes a log. `replay` reruns a log, and `nwb` exports one.
"""
