"""The options of `trainmark forecast`. It imports the rest only when it is called."""

import typer

from trainmark.machine.locks import host_lock
from trainmark.spec.errors import counted
from trainmark.tools.conventions import AsJson, ConfigFiles, ConfigPairs, KeepingOrder, plain_errors

commands = typer.Typer()


@commands.command(cls=KeepingOrder)
def forecast(
    as_json: AsJson = False, configfile: ConfigFiles = None, config: ConfigPairs = None
) -> None:
    """Say whether each cell fits its card, and its time and cost, with no GPU and no weights."""
    from trainmark.plan.resolve import resolve_studies
    from trainmark.study.load import load_config, parse_overrides
    from trainmark.tools.forecast import view
    from trainmark.tools.forecast.cells import forecast_studies
    from trainmark.tools.forecast.page import write_forecast
    from trainmark.tools.forecast.tracer import Tracer

    with plain_errors(), host_lock(exclusive=False):
        loaded = load_config(configfile or [], parse_overrides(config or []))
        loaded = loaded.model_copy(update={"rehearse": False})
        studies = resolve_studies(loaded, weights=False)
        cells = counted(sum(len(study.specs) for study in studies), "cell")
        typer.echo(f"Taking a step of {cells} on fake tensors.", err=True)
        with Tracer(loaded) as tracer:
            answers = list(map(view.Answer, studies, forecast_studies(studies, tracer)))
        for answer in (each for each in answers if each.has_numbers):
            write_forecast(answer)
        typer.echo(view.as_json(answers) if as_json else "\n\n".join(map(view.as_text, answers)))
