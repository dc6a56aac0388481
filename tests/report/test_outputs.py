import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape

import pytest
from support.grids import small_grid
from support.records import make_entry, make_record, make_runs, make_study, make_untimed
from support.tables import read_table

from trainmark.records.record import Cost, Curve, History, Launch, Timing
from trainmark.report.outputs import read_summary, render, write_tables
from trainmark.report.terminal import show
from trainmark.spec.errors import UserError

LABELS = {"cpu": "a_b & 50% <i>", "cpu-x2": r"$x \frac$", "gpu": "=1+1"}
WITHOUT = """
import sys
from pathlib import Path
class Absent:
    def find_spec(name, *_):
        if name in sys.argv[3:]:
            raise ImportError(name)
sys.meta_path.insert(0, Absent)
from trainmark.report import outputs
from trainmark.report.terminal import show
folder = outputs.StudyFolder(Path(sys.argv[2]))
if summary := getattr(outputs, sys.argv[1])(folder):
    show(summary, folder)
"""


def run_without(modules, function, root, **options):
    subprocess.run([sys.executable, "-c", WITHOUT, function, root, *modules], check=True, **options)


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = small_grid(tmp_path_factory.mktemp("study"), labels=LABELS, rehearsal=True)
    (next(folder.runs.iterdir()) / "cut.json").write_text("{")
    folder.figures.mkdir()
    for name in "energy.pdf", "throughput-2.png", "mine.pdf":
        (folder.figures / name).write_text("from before")
    render(folder)
    return folder


def test_the_same_records_give_the_same_bytes_elsewhere_and_with_no_framework(study, tmp_path):
    copy = tmp_path / "a copy"
    shutil.copytree(study.root, copy, ignore=shutil.ignore_patterns("tables", "*.png", "*.html"))
    (tmp_path / "matplotlibrc").write_text("font.size: 30\nsavefig.dpi: 20\n")
    unlike = os.environ | {"PYTHONHASHSEED": "7", "TZ": "Asia/Tokyo"}
    run_without(["tensorflow", "keras", "jax", "torch"], "render", copy, cwd=tmp_path, env=unlike)
    first, second = contents(study.root), contents(copy)
    assert [path for path in first | second if first.get(path) != second.get(path)] == []


def test_tables_need_no_plotting_library(tmp_path):
    folder = make_study(tmp_path, [make_record()])
    run_without(["matplotlib", "pandas"], "write_tables", tmp_path)
    assert len(read_table(folder)) == 1


def test_the_summary_that_ends_a_run_needs_no_pandas(tmp_path, capfd):
    make_study(tmp_path, [make_record()])
    run_without(["matplotlib", "pandas"], "read_summary", tmp_path)
    assert "Step (ms)" in capfd.readouterr().out


def test_stale_figures_go_and_the_users_own_stay(study):
    old = [path.name for path in study.figures.iterdir() if path.read_bytes() == b"from before"]
    assert old == ["mine.pdf"]


def test_fonts_are_embedded_as_truetype(study):
    pdf = (study.figures / "throughput.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_every_table_of_a_rehearsal_says_so(study):
    files = [*study.tables.iterdir(), study.report]
    assert len(files) == 7
    assert [path.name for path in files if "rehearsal" not in path.read_text()] == []


def test_the_report_is_whole_in_one_file_and_opens_with_the_answer(study):
    page = study.report.read_text()
    assert re.findall(r'(?:src|href)="(?!data:|#)', page) == []
    assert page.count("<img") == len(list(study.figures.glob("*.png")))
    order = ["best throughput", 'class="chart"', "No GPU here.", "<table", "input pipeline"]
    order += ["cut.json is damaged", "<img", "Equivalence audit", "3.16.0"]
    places = [page.index(text) for text in order]
    assert places == sorted(places)


def test_labels_stay_text_in_the_report(study):
    page = study.report.read_text()
    assert "<i>" not in page
    assert all(label in unescape(page) for label in LABELS.values())


def test_the_summary_names_a_crash_with_its_log_and_cuts_no_number(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    crash = make_untimed("failed", "It broke [/bold].", batch=64, launch=Launch(log="logs/a.log"))
    folder = make_study(tmp_path, [*make_runs([10, 11, 10.5]), crash], labels={"32": "[red]"})
    write_tables(folder)
    show(read_summary(folder), folder)
    shown = capsys.readouterr().out
    assert "mlp-cpu-b64: Failed: It broke [/bold]. See logs/a.log." in shown
    assert all(text in shown for text in ("[red]", "10.5 [9.3, 11.9]", str(folder.tables)))


def test_a_study_with_nothing_measured_still_has_a_report(tmp_path):
    folder = make_study(tmp_path, [], [make_entry()])
    render(folder)
    assert "No cell has a measurement to draw yet." in folder.report.read_text()


def test_a_folder_that_cannot_be_written_gets_a_message(tmp_path):
    folder = make_study(tmp_path, [make_record()])
    folder.tables.write_text("in the way")
    with pytest.raises(UserError, match="Cannot write in"):
        write_tables(folder)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_absurd_values_crash_nothing(tmp_path):
    huge, wild = 10**400, [1e308, -1e308, 1e23]
    absurd = {
        "timing": Timing(1e308, None, None, [huge, 1], [1e-320, 1e308]),
        "history": History([huge, -1, 0], wild, wild, wild, wild, wild, wild),
        "curve": Curve([huge, 0], [1e308, None]),
        "cost": Cost(huge, huge, 1e-320, -1.0, 1e308, 1e308),
    }
    lonely = replace(make_record().history, loss=[None, 1e30, 1e30], epoch_s=[0.0, None, 1.0])
    records = make_runs([1e-8, 1e20]) + make_runs([1e20, 1e-8], device="gpu", history=lonely)
    records += make_runs([1, 1], device="tpu", **absurd)
    folder = make_study(tmp_path, records, baseline={"device": "cpu"}, target_accuracy=0.5)
    render(folder)
    rows = read_table(folder)
    assert [bool(row["step_ms"]) for row in rows] == [True, True, False]
    assert not {"inf", "-inf", "nan"} & {value for row in rows for value in row.values()}


SORT_TWICE = """<script>
const heading = [...document.querySelectorAll("th")].find((th) => th.textContent === "Samples/s");
const column = () => [...document.querySelectorAll("tbody tr")]
  .map((row) => row.cells[heading.cellIndex].textContent).join(";");
const seen = [0, 1].map(() => (heading.firstChild.click(), column()));
addEventListener("load", () => {
  const broken = [...document.images].filter((image) => !image.naturalWidth).length;
  document.title = [...seen, broken, document.querySelectorAll("i").length].join("|");
});
</script>"""


@pytest.mark.slow
def test_the_report_shows_its_figures_and_sorts_its_table_in_a_browser(study, tmp_path):
    page = tmp_path / "report.html"
    page.write_text(study.report.read_text().replace("</body>", SORT_TWICE))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync "
    flags += "--disable-background-networking --disable-component-update --dump-dom"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    up, down, broken, italics = re.search("<title>(.*)</title>", dom)[1].split("|")
    rates = sorted(filter(None, up.split(";")), key=lambda text: float(text.replace(",", "")))
    assert len(rates) == 4
    assert (up.split(";"), down.split(";")) == ([*rates, "", ""], [*reversed(rates), "", ""])
    assert (broken, italics) == ("0", "0")
