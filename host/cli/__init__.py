"""The command line. Each command, or small group of commands, has a module that is named for it.

Typer builds a command's options from its function's annotations, and its help from the docstring. A command imports
what it needs when it runs, so that `--help` is quick and loads no NumPy.

The other modules are shared: `options` and `presets` define options, `output` prints a command's answer, `networks`,
`samples` and `backends` turn options into objects, `destinations` guards what is written, and `interrupts` handles
Ctrl-C.
"""

import atexit
import gc
import json
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import spikerig
from spikerig.host.cli import (
    conform,
    decode,
    demo,
    deploy,
    doctor,
    evolve,
    export,
    features,
    firmware,
    infer,
    inspect,
    interrupts,
    mea,
    predict,
    reproduce,
    robustness,
    serve,
    train,
)
from spikerig.host.cli.options import is_usage_error
from spikerig.support.text import printable

# `interrupts.watch` forces an exit soon after Ctrl-C. These commands go without it, since they may need longer to
# stop a stimulator that is wired to living cells.
_COMMANDS_THAT_STIMULATE = ("mea", "serve")


class _RootCommand(TyperGroup):
    """`spikerig` itself. With `--json`, it answers with one object even if the options cannot be parsed."""

    def resolve_command(self, context: Any, args: list[str]) -> Any:
        context.meta["json"] = "--json" in args
        return super().resolve_command(context, args)

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:
            if is_usage_error(error):
                if context.meta.get("json"):
                    print(json.dumps({"error": error.format_message()}))
                error.message = printable(error.message)  # it may quote the user's text
            raise


app = typer.Typer(
    cls=_RootCommand,
    help="What you train is what runs, spike for spike, or we name the first neuron that differs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"spikerig {spikerig.__version__}")
        raise typer.Exit


@app.callback()
def _root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before any command."""


# In the order of `--help`.
app.command()(demo.demo)
app.command()(train.train)
app.command()(evolve.evolve)
app.command()(robustness.robustness)
app.command()(export.export)
app.command()(inspect.inspect)
app.command()(predict.predict)
app.command()(deploy.deploy)
app.command(cls=conform.ConformCommand)(conform.conform)
app.command()(infer.infer)
app.command()(decode.decode)
app.command()(features.features)
app.command()(firmware.firmware)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.add_typer(mea.app, name="mea")
app.add_typer(reproduce.app, name="reproduce")


def main() -> None:
    """Run the `spikerig` command."""
    # OpenMP's threads spin for milliseconds by default, which makes training many times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    atexit.register(gc.freeze)  # or Python spends 0.4 s at exit collecting Numba's and SciPy's objects
    command_name = sys.argv[1] if len(sys.argv) > 1 else None
    if command_name not in _COMMANDS_THAT_STIMULATE:
        interrupts.watch(as_json="--json" in sys.argv)
    app(prog_name="spikerig")
