"""Prune a network until it meets a budget.

`search.py` decides which layers give up more than others, with the help of `probes.py`. `allocation.py` finds how much
that must be to meet the budget. A *pruner* (`base.py`) then takes that much away, and lets what is left make up for it.
`weights.py` sets single weights to zero, which saves synaptic operations. `channels.py` removes whole channels or
neurons, since only that saves flash and cores.
"""
