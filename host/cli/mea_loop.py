"""`spikerig mea loop`, which closes the loop between a rig and a network, and `mea replay`, which checks a log.

A *rig* is a stimulator and a recorder that are wired to a culture of neurons on a multi-electrode array (MEA).
A *tick* is the time for one step of the network. In real time, a tick that overruns has *missed* its deadline.
"""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.mea_options import Arm, LogFile, NewLog, RealTime, RigName, make_session
from spikerig.host.cli.mea_run import show_summary
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Dt, Json, LavaPython, Net, Reset, Seed, Source, Target
from spikerig.host.cli.output import Output, command


def loop(
    net: Net,
    rig: RigName = "emulator",
    target: Target = "engine",
    seconds: Annotated[float, Option(help="How long to run by the rig's clock, or until its recording ends.")] = 10,
    tick_ms: Annotated[float, Option(help="The time for one step of the network, in ms.")] = 1,
    log: NewLog = None,
    arm: Arm = False,
    real_time: RealTime = False,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    seed: Seed = 0,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Feed a rig's spikes to a network, and stimulate with its output."""
    with command(as_json) as output:
        from spikerig.host.mea.loop import run_loop

        session = make_session(rig, log, arm, real_time, seed)
        network = read_network(net, dt, reset=reset, source=source)
        tick_seconds = tick_ms / 1000
        summary = run_loop(network, resolve_target(target, lava_python), session, seconds, tick_seconds)
        output.data = summary | {"log": session.log}
        _show_pulses(output, summary)
        _show_deadlines(output, summary)
        output.say(f"The log is {session.log}.")


def replay(log: LogFile, target: Target = "engine", lava_python: LavaPython = None, as_json: Json = False) -> None:
    """Rerun a log's network or analysis on its spikes, and compare."""
    with command(as_json) as output:
        from spikerig.host.mea.replay import replay as replay_log

        summary = replay_log(log, resolve_target(target, lava_python))
        output.data = summary
        is_closed_loop = "ticks" in summary
        if "protocol" in summary:
            _show_protocol(output, summary)
        elif is_closed_loop:
            output.say(
                f"{summary['ticks']:,} ticks, {summary['missed']:,} of them late; "
                f"{summary['spikes_compared']:,} spikes compared."
            )
        else:
            show_summary(output, summary)
        if summary["complete"] is False:
            output.say("The run was cut short, and was replayed as far as its log goes.", "yellow")
        output.conclude(bool(summary["matches"]), "This is what the log has.", _describe_mismatch(summary, target))


def _show_protocol(output: Output, summary: dict[str, Any]) -> None:
    output.say(
        f"The log has {summary['trains']:,} trains, {summary['spikes']:,} spikes and {summary['marks']:,} marks. "
        "Each train was checked against the rig's limits again."
    )
    if summary["loops"]:
        output.say(
            "A log holds no code, so its loop's function was not run. In Python, replay(log, function=...) does."
        )


def _show_pulses(output: Output, summary: dict[str, Any]) -> None:
    output.say(
        f"{summary['ticks']:,} ticks: {summary['spikes']:,} spikes came in, and {summary['pulses']:,} pulses went out."
    )
    too_late = summary["late"]
    too_soon = summary["withheld"] - too_late
    if too_soon:
        output.say(f"{too_soon:,} more were withheld, since they came too soon after the last.", "yellow")
    if too_late:
        output.say(f"{too_late:,} more were withheld, since they would have been late.", "yellow")


def _show_deadlines(output: Output, summary: dict[str, Any]) -> None:
    if not summary["real_time"]:
        output.say("Time was simulated, so there were no deadlines: --real-time sets them.")
        return
    delay = summary["delay_us"]
    delays = f"median {delay['median']:g} us, 99th percentile {delay['p99']:g} us, longest {delay['max']:g} us"
    style = "yellow" if summary["missed"] else ""
    output.say(f"{summary['missed']:,} deadlines were missed. Delay: {delays}.", style)


def _describe_mismatch(summary: dict[str, Any], target: str) -> str:
    """Return what to say if a replay on `target` does not match its log."""
    if difference := summary.get("difference"):
        return str(difference)
    if first := summary.get("first_mismatch"):
        where = "only in the log" if first["logged"] else f"only on {target}"
        return f"Output neuron {first['neuron']} is the first to differ: at tick {first['tick']} it fires {where}."
    if summary["matches"] is None:
        return "The log holds no result to compare with."
    return "This differs from the log."
