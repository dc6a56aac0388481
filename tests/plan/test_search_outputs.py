"""A search's outcome reaches best.json, the report and the terminal."""

import json

from support.made_up_runs import MadeUpRuns

from trainmark.report.outputs import read_summary, write_tables
from trainmark.report.page import report_html
from trainmark.report.terminal import show_answer


def test_every_output_names_the_winner_and_no_other_best(study, capsys):
    here = study({"batch": [10, 20]}, search="throughput")
    summary = MadeUpRuns(lambda spec: spec.cell.batch).invoke()
    write_tables(here.study)
    show_answer(read_summary(here.study), here.study)
    assert json.loads((here.study.root / "best.json").read_text())["best"]["batch"] == 20
    for text in capsys.readouterr().out, report_html(summary, []):
        assert ("chose mlp, cpu, batch 20" in text, "  batch: 20\n" in text) == (True, True)
        assert "best throughput" not in text
