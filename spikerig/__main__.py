"""`python -m spikerig` is the `spikerig` command."""

from spikerig.host.cli import main

main()
