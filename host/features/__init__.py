"""Turn rows or sequences into features, with a spiking `pool` or an echo state `reservoir`. See `docs/features.md`.

`sequences` has what the two share, and `readouts` makes predictors of them. `extraction` and `sequence_extraction` are
the work of `spikerig features`. `scoring` and `measures` judge the features, and `report` and `figures` show them.
"""
