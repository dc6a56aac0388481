import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from support.grids import grid_with_gaps, small_grid
from support.records import make_fingerprint, make_record, make_runs, make_study, make_untimed

from trainmark.records.record import Cost, Evidence
from trainmark.report.outputs import write_tables
from trainmark.spec.run import NetworkSpec, Training

LABELS = {"cpu": "a_b & 50% <i>", "cpu-x2": "$x | *y* [z](w)", "gpu": "=1+1"}


def test_markdown_shows_labels_as_they_were_typed(tmp_path):
    folder = small_grid(tmp_path, labels=LABELS)
    write_tables(folder)
    page = MarkdownIt().enable("table").render((folder.tables / "summary.md").read_text())
    for label in "a_b &amp; 50% &lt;i&gt;", "$x | *y* [z](w)", "=1+1":
        assert f">{label}</td>" in page
    assert page.count("<tr>") == 7


def test_doubtful_speedups_are_marked_and_the_marks_explained(tmp_path):
    odd = make_runs([9, 10, 11], jit=True, fingerprint=make_fingerprint(2))
    folder = make_study(tmp_path, make_runs([10] * 3) + odd, baseline={"jit": False})
    write_tables(folder)
    text = (folder.tables / "summary.md").read_text()
    assert r"1.00 [0.78, 1.29]\~!" in text
    assert r"\~ The runs cannot tell" in text
    assert "! This cell or its baseline disagrees" in text


def markdown_of(folder):
    write_tables(folder)
    return (folder.tables / "summary.md").read_text()


def test_a_script_s_wait_for_input_and_a_language_model_s_tokens_are_shown(tmp_path):
    script, gpt = make_record(network="script"), make_record(network="gpt", cost=Cost(tokens=10))
    spec = replace(script.spec, network=NetworkSpec(command=("python", "train.py")))
    script = replace(script, spec=spec, evidence=Evidence(input_wait_share=0.25))
    headings, _, *lines = markdown_of(make_study(tmp_path, [script, gpt])).splitlines()[2:6]
    rows = [dict(zip(headings.split(" | "), line.split(" | "), strict=True)) for line in lines]
    shown = {(row["Tokens/s"], row["Input wait (%)"]) for row in rows}
    assert shown == {("", "25.0"), ("32,000", "")}


def test_a_metric_takes_a_label(tmp_path):
    folder = make_study(tmp_path, [make_record()], labels={"accuracy": "top-1 ImageNet"})
    assert "| Top-1 ImageNet |" in markdown_of(folder)


def test_notes_explain_a_missing_interval_and_runs_of_a_fixed_time(tmp_path):
    runs = make_runs([10]) + make_runs([5, 6, 7], batch=64)
    timed = [replace(run, spec=replace(run.spec, training=Training(seconds=1))) for run in runs]
    text = markdown_of(make_study(tmp_path / "timed", timed, baseline={"batch": 32}))
    assert ("too few rounds" in text, "a fixed time" in text) == (True, True)
    text = markdown_of(make_study(tmp_path / "plain", runs))
    assert ("too few rounds" in text, "a fixed time" in text) == (False, False)


def test_numbers_are_rounded_as_in_the_table_and_absent_if_not_measured(tmp_path):
    folder = make_study(tmp_path / "s", make_runs([10, 11, 10.5]))
    write_tables(folder)
    text = (folder.tables / "numbers.tex").read_text()
    assert "10.5 {[}9.3, 11.9{]}" in (folder.tables / "summary.tex").read_text()
    for quoted in "step_ms}{10.5}", "step_ms_low}{9.3}", "parameters}{101,770}":
        assert f"{{s/mlp-cpu-b32/{quoted}" in text
    assert "speedup" not in text


def test_the_latex_table_says_a_status_where_the_number_goes(tmp_path):
    records = [make_record(), make_record(batch=64, status="invalid"), make_untimed("oom", batch=8)]
    folder = make_study(tmp_path, records)
    write_tables(folder)
    lines = (folder.tables / "summary.tex").read_text().splitlines()
    assert [line.split(" & ")[:2] for line in lines if " & " in line] == [
        ["Batch size", "Step (ms)"],
        ["32", "10.0"],
        ["64", "10.0 (invalid)"],
        ["8", "out of memory"],
    ]


def typeset(folder, body):
    (folder.tables / "paper.tex").write_text(
        r"\documentclass{article}\usepackage[paperwidth=40cm]{geometry}\usepackage{booktabs}"
        rf"\input{{numbers}}\input{{numbers}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    return subprocess.run(command, cwd=folder.tables, capture_output=True, errors="replace")


@pytest.mark.slow
def test_the_table_and_the_numbers_compile_with_any_label(tmp_path):
    labels = {"gpu": "a_b & 50% <i>", "multigpu": "$x =1+1", "tpu": r"\input{x} #1 ~^"}
    labels |= {"cnn10": '[1] "é" ł ß 2\u00d7 日本 \u03b1 ð `', "wrn-28-10": "*--"}
    folder = grid_with_gaps(tmp_path / "my study", labels=labels, rehearsal=True)
    write_tables(folder)
    quote = r"\trainmark{my-study-rehearsal}{cnn10-gpu-b128}"
    done = typeset(
        folder, rf"Has {quote}{{parameters}} in ${quote}{{step_ms}}$.\par\input{{summary}}"
    )
    assert done.returncode == 0, done.stdout
    command = ["pdftotext", "-layout", "paper.pdf", "-"]
    text = subprocess.run(command, cwd=folder.tables, capture_output=True, text=True).stdout
    for shown in "Has 101,770 in", "b & 50% <i>", "x =1+1", "input{x} #1", "U+65E5", "rehearsal":
        assert shown in text

    unmeasured = typeset(folder, quote + "{energy_j}")
    assert unmeasured.returncode != 0
    assert "No value for" in unmeasured.stdout
