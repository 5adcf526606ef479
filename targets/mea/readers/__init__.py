"""A reader for each source of recorded spikes. `recordings.read_spikes` chooses one. See `docs/recordings.md`.

Each reader returns `trains.SpikeTrains`. Its errors speak of the file as "it", since the caller puts the path first.
"""
