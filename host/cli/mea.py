"""`spikerig mea`: the group of commands for cultures on multi-electrode arrays (MEAs)."""

from typer import Typer

from spikerig.host.cli import mea_check, mea_export, mea_info, mea_loop, mea_report, mea_run

app = Typer(help="Cultures on multi-electrode arrays, and their recordings.", no_args_is_help=True)
# In the order of `--help`.
app.command()(mea_check.check)
app.command()(mea_run.calibrate)
app.command()(mea_run.run)
app.command()(mea_loop.loop)
app.command()(mea_loop.replay)
app.command()(mea_export.export)
app.command()(mea_info.info)
app.command()(mea_report.report)
