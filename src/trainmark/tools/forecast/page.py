"""A forecast's own folder: its page, its table and its figure."""

import msgspec
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from trainmark.records.forecast import CellForecast, Forecast
from trainmark.report.figures import canvas
from trainmark.report.page import Picture, page_template
from trainmark.report.tables.csv_files import csv_line
from trainmark.tools.conventions import marked_json, write_folder
from trainmark.tools.forecast import view

_PITCH_IN, _MOST_DRAWN = 0.26, 40
_LOOKS = dict(zip(view.PARTS, canvas.LOOKS, strict=False))
_CAPTION = "Forecast, not measured: the peak memory of a card, and the speed of the cells that fit."


def write_forecast(answer: view.Answer) -> None:
    with canvas.paper_style():
        figure = _figure(answer)
        drawn = {suffix: canvas.encode(figure, suffix) for suffix in ("png", "pdf")}
    page = page_template("forecast.html", __package__).render(
        name=answer.study.name,
        conclusions=list(view.conclusions(answer)),
        remarks=list(view.remarks(answer)),
        picture=Picture("forecast", _CAPTION, canvas.PAGE_IN, drawn),
        notice=view.NOT_MEASURED,
        tables=[view.main_table(answer), view.detail_table(answer)],
    )
    rows = [view.fields_of(cell, answer.study.name) for cell in answer.cells]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [csv_line(columns), *(csv_line(map(row.get, columns)) for row in rows)]
    stored = msgspec.to_builtins(Forecast(answer.study.name, answer.cells))
    files = {
        "forecast.json": marked_json("forecast", stored).encode(),
        "forecast.csv": "".join(lines).encode(),
        "report.html": page.encode(),
        **{f"forecast.{suffix}": content for suffix, content in drawn.items()},
    }
    write_folder(answer.study.folder.forecast, "forecast", files)


def _figure(answer: view.Answer) -> Figure:
    every = [cell for cell in answer.cells if cell.memory]
    cells = every[:_MOST_DRAWN]
    timed = [cell for cell in cells if cell.step_ms and cell.fits != "no"]
    figure = canvas.new_figure(canvas.PAGE_IN, len(cells) * _PITCH_IN + 0.6)
    memory, *speed = figure.subplots(1, 1 + bool(timed), sharey=True, squeeze=False)[0]
    for y, cell in enumerate(cells):
        left = 0.0
        for part, look in _LOOKS.items():
            size = getattr(cell.memory, part) / 1e9
            memory.barh(y, size, 0.6, left, color=look.colour, edgecolor="white", linewidth=0.4)
            left += size
        if cell.usable_bytes:
            memory.vlines(cell.usable_bytes / 1e9, y - 0.45, y + 0.45, color="black", linewidth=1.2)
        if cell in timed:
            rate = _rate(cell, timed)
            ends = rate / cell.range_factor, rate * cell.range_factor
            speed[0].plot(ends, (y, y), color=canvas.NEUTRAL.colour, linestyle=":")
            speed[0].plot(rate, y, **canvas.marker_style(canvas.NEUTRAL, hollow=True))
        elif speed and cell.fits == "no":
            place = speed[0].get_yaxis_transform()
            speed[0].text(0.02, y, "does not fit", transform=place, va="center", color=canvas.GREY)
    memory.set_yticks(range(len(cells)), [canvas.wrapped(answer.name(c), 40, 2) for c in cells])
    memory.set(ylim=(len(cells) - 0.5, -0.5), xlabel="Forecast peak memory (GB)")
    for ax in speed:
        unit = "tokens" if all(cell.tokens for cell in timed) else "samples"
        ax.set(xlim=(0, None), xlabel=f"Forecast {unit} a second")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    for ax in (memory, *speed):
        ax.grid(visible=False, axis="y")
        ax.grid(axis="x")
    keys = [canvas.key(part, look._replace(marker="s")) for part, look in _LOOKS.items()]
    keys += [canvas.key("usable", canvas.Look("black", "|"))] * any(c.usable_bytes for c in cells)
    cut = [f"These are the first {_MOST_DRAWN} cells."] * (len(every) > len(cells))
    return canvas.finish(figure, keys, [view.NOT_MEASURED, *cut])


def _rate(cell: CellForecast, timed: list[CellForecast]) -> float:
    return (cell.tokens_per_s if all(each.tokens for each in timed) else cell.samples_per_s) or 0.0
