"""The command line."""

import typer

from spikerig.host.cli import checking, features, learning, logic, mea, recordings, reproduce, serving, shipping

app = typer.Typer(
    help="What you train is what runs, spike for spike, or we name the first neuron that differs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for function in (
    learning.demo,
    learning.train,
    learning.evolve,
    shipping.export,
    shipping.inspect,
    shipping.deploy,
    checking.conform,
    logic.infer,
    logic.decode,
    features.features,
    serving.serve,
    shipping.doctor,
):
    app.command()(function)
mea.app.command()(recordings.info)
app.add_typer(mea.app, name="mea")
app.add_typer(reproduce.app, name="reproduce")


def main() -> None:
    """Run the `spikerig` command."""
    app(prog_name="spikerig")
