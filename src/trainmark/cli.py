"""The `trainmark` command. Each command imports what it needs, so that all of them start fast."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from trainmark import __version__
from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.tools.bench.command import commands as bench
from trainmark.tools.compare.command import commands as compare
from trainmark.tools.conventions import AsJson, ConfigFiles, ConfigPairs, KeepingOrder, plain_errors
from trainmark.tools.fleet.command import commands as fleet
from trainmark.tools.forecast.command import commands as forecast
from trainmark.tools.history.command import commands as history
from trainmark.tools.imports.command import commands as imports
from trainmark.tools.reproduce.command import commands as reproduce
from trainmark.tools.why.command import commands as why

# --help lists the commands under these headings, in this order.
QUESTIONS: dict[str, list[str]] = {
    "Before I have the hardware: will it fit, how long, at what cost?": ["forecast"],
    "When I have it: which device, batch and settings are fastest?": ["run", "init", "plan"],
    "When it is slow: why, and what would help?": ["why"],
    "When I change it: is it faster, and does it still compute the same?": ["bench", "compare"],
    "Look after machines": ["check", "fleet", "history"],
    "Work with results and configs": ["report", "import", "reproduce", "schema"],
}


class _ByQuestion(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        order = [name for names in QUESTIONS.values() for name in names]
        return sorted(self.commands, key=order.index)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for heading, names in QUESTIONS.items():
            for name in names:
                self.commands[name].rich_help_panel = heading  # type: ignore[attr-defined]
        super().format_help(ctx, formatter)


app = typer.Typer(
    cls=_ByQuestion, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for tool in (forecast, bench, why, compare, imports, history, fleet, reproduce):
    app.add_typer(tool)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"trainmark {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Find how to train a network faster, by running the experiment. Start with your question."""


@app.command(cls=KeepingOrder)
def plan(
    as_json: AsJson = False,
    configfile: ConfigFiles = None,
    config: ConfigPairs = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Plan as profiles/slurm would.")] = False,
) -> None:
    """Show the devices and runtime found, and whether each cell would run, and why."""
    from trainmark.study.load import load_config, parse_overrides
    from trainmark.workflow.plan_view import show_plan

    with plain_errors():
        overrides = parse_overrides(config or [])
        show_plan(load_config(configfile or [], overrides), as_json, cluster=slurm)


@app.command()
def init(
    directory: Annotated[Path, typer.Argument()] = Path(),
    template: Annotated[
        str | None,
        typer.Option(metavar="keras|torch|hub|script|slurm", help="Start from a small example."),
    ] = None,
) -> None:
    """Start a study folder: a Snakefile, a config and the profiles. Nothing is overwritten."""
    from trainmark.workflow.starter import start_folder

    with plain_errors():
        for path, written in start_folder(directory, template).items():
            typer.echo(f"{'wrote' if written else 'kept '} {path}")
    typer.echo("Edit config/config.yaml there, then: trainmark plan && trainmark run")


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, with which an editor completes and checks it."""
    from trainmark.workflow.schema import schema_text

    typer.echo(schema_text(), nl=False)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(context: typer.Context) -> None:
    """Run the study folder's workflow, and print its answer.

    --configfile FILE merges in a config, and --config KEY=VALUE changes one key.
    --verbose shows Snakemake's own output. Every other argument goes to Snakemake.
    """
    from trainmark.workflow.run import run_workflow

    with plain_errors():
        raise typer.Exit(run_workflow(context.args))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def check(
    context: typer.Context,
    device: Annotated[list[str] | None, typer.Option(help="Only this profile.")] = None,
    framework: Annotated[
        list[str] | None, typer.Option(help="In place of TensorFlow, and of JAX on a TPU.")
    ] = None,
) -> None:
    """Try a convolution, a recurrent layer and the all-reduce on each profile.

    Other arguments go to Snakemake. Exit 1 if a run on hardware that is here is not ok.
    """
    from trainmark.workflow.check import run_check

    with plain_errors():
        raise typer.Exit(run_check(context.args, device or [], framework or []))


@app.command()
def report(study: Annotated[Path, typer.Argument(metavar="RESULTS/STUDY")]) -> None:
    """Rebuild a study's tables, figures and report from its records."""
    with plain_errors(), host_lock(exclusive=False):
        from trainmark.report.outputs import render
        from trainmark.report.terminal import show

        show(render(StudyFolder(study)), StudyFolder(study))
