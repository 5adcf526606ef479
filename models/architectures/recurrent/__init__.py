"""The recurrent spiking neural network (RSNN): layers of LIF neurons that feed themselves, and a leaky readout.

- `config` has its settings, and loads without torch.
- `layers` has its layers, as they train.
- `model` puts them together, and is what the rest of spikerig uses.
- `lowering` turns them into a `Network`, and takes a network's weights back.
- `grid` chooses the values to which each layer's weights are rounded.
- `integer_pass` runs them in the chip's integers.
"""
