"""A trainable model that is made from any static `Network`, so that an imported network can be fine-tuned.

`model.py` is the `Trainable`. It runs its network in torch with `unrolled.py`, which takes the projections from
`synapses.py` and the neurons from `kinds.py`. `roles.py` says which weights may learn. `grid.py` fixes the values to
which they are rounded, and `float_form.py` takes an integer network back to floats.
"""
