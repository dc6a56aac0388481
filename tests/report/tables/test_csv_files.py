from dataclasses import replace

import pytest
from support.records import (
    make_entry,
    make_imported,
    make_record,
    make_runs,
    make_study,
    make_untimed,
)
from support.tables import read_table

from trainmark.paths import ASSETS
from trainmark.records.record import Cost, Evidence, Machine
from trainmark.report.outputs import write_tables
from trainmark.spec.cell import AXES

PROMISED = {
    "summary": "status reason warnings runs parameters step_ms step_ms_low step_ms_high "
    "samples_per_s speedup speedup_low speedup_high compile_s epoch_s loss accuracy "
    "time_to_target_s peak_memory_mb hardware",
    "runs": "repeat status step_ms loss accuracy runtime started_at ended_at",
    "history": "repeat epoch epoch_s learning_rate loss accuracy val_loss val_accuracy",
}


def written(tmp_path, records, unrun=(), table="summary", **manifest):
    folder = make_study(tmp_path, records, unrun, **manifest)
    write_tables(folder)
    return read_table(folder, table)


def numbers(row, *columns):
    return pytest.approx([float(row[column]) for column in columns])


@pytest.mark.parametrize("table", PROMISED)
def test_the_promised_columns_are_there_even_with_no_records_and_all_are_documented(
    tmp_path, table
):
    written(tmp_path, [])
    header = (tmp_path / "tables" / f"{table}.csv").read_text().strip().split(",")
    assert set(header) >= {*AXES, *PROMISED[table].split()}
    manual = (ASSETS / "docs" / "results.md").read_text()
    stems = {column.removesuffix("_low").removesuffix("_high") for column in header}
    assert [stem for stem in stems if f"`{stem}`" not in manual] == []


def test_a_cell_is_the_geometric_mean_of_its_runs(tmp_path):
    (row,) = written(tmp_path, make_runs([10, 40]), target_accuracy=0.7)
    assert numbers(row, "step_ms", "samples_per_s", "epoch_s") == [20, 1600, 2.56]
    assert numbers(row, "time_to_target_s", "runs", "parameters") == [5.12, 2, 101_770]
    assert row["reached_target"] == "2 of 2"


def test_what_was_not_measured_is_empty(tmp_path):
    unrun = [make_entry("skipped", "No GPU.", device="gpu"), make_entry(batch=64)]
    rows = written(tmp_path, [make_untimed("oom")], unrun, baseline={"device": "cpu"})
    assert [row["status"] for row in rows] == ["oom", "skipped", "pending"]
    assert {row[column] for row in rows for column in PROMISED["summary"].split()[4:-1]} == {""}


def test_a_target_that_some_or_all_runs_missed_says_so(tmp_path):
    good = make_record()
    poor = replace(good.history, val_accuracy=[0.1, 0.2, 0.3])
    records = [good, make_record(repeat=1, history=poor), make_record(batch=64, history=poor)]
    some, none = written(tmp_path, records, target_accuracy=0.7)
    assert (some["reached_target"], some["time_to_target_s"]) == ("1 of 2", "2.56")
    assert (none["reached_target"], none["time_to_target_s"]) == ("not reached", "")


def test_a_ceiling_serves_only_cells_that_ran_like_its_run(tmp_path):
    plain = Cost(forward_flops=1_000_000)
    records = [
        make_record(cost=replace(plain, ceiling_flops_per_s=96e9)),
        make_record(batch=64, cost=plain),
        make_record(precision="mixed_bfloat16", cost=plain),
        make_record(batch=128, cost=plain, machine=Machine("Other CPU")),
    ]
    rows = written(tmp_path, records)
    assert numbers(rows[0], "flops_per_s") == [3 * 1e6 * 3200]
    assert [row["ceiling_share"] for row in rows] == ["0.1", "0.2", "", ""]


def test_flops_are_those_that_ran_and_no_utilization_is_above_the_peak(tmp_path):
    frozen = Cost(forward_flops=1_000_000, training_flops=1_250_000)
    records = [
        make_record(cost=frozen),
        make_record(network="older", cost=Cost(forward_flops=500_000)),
        make_record(network="older-frozen", cost=Cost(forward_flops=1_000_000)),
        make_record(network="peak-too-low", cost=replace(frozen, training_flops=3_000_000)),
    ]
    rows = written(tmp_path, records, peak_tflops={"cpu": {"float32": 0.008}})
    assert numbers(rows[0], "flops_per_s", "mfu") == [1.25e6 * 3200, 0.5]
    assert numbers(rows[1], "flops_per_s", "mfu") == [3 * 0.5e6 * 3200, 0.6]
    assert (rows[2]["flops_per_s"], rows[2]["mfu"], rows[3]["mfu"]) == ("", "", "")
    assert numbers(rows[3], "flops_per_s") == [3e6 * 3200]
    assert ["no MFU" in row["warnings"] for row in rows] == [False, False, True, True]


def test_energy_and_money_follow_from_the_time_trained(tmp_path):
    records = [make_record(device="gpu", cost=Cost(energy_j=1228.8)), make_record()]
    gpu, cpu = written(tmp_path, records, price_per_hour={"gpu": 3.6}, target_accuracy=0.7)
    assert numbers(gpu, "joules_per_sample", "cost_per_run") == [0.1, 0.00384]
    assert numbers(gpu, "cost_to_target", "cost_per_million_samples") == [0.00256, 0.3125]
    assert (cpu["energy_j"], cpu["cost_per_run"]) == ("", "")


def test_evidence_shows_what_auto_resolved_to_and_never_guesses(tmp_path):
    records = [
        make_record(repeat=repeat, evidence=Evidence(rnn_kernel=kernel, compiled=False))
        for repeat, kernel in enumerate(["cudnn", "generic"])
    ]
    seen, imported = written(tmp_path, [*records, make_imported([2.0, 1.0], batch=64)])
    assert (seen["rnn_kernel"], seen["ran_rnn_kernel"]) == ("auto", "cudnn / generic")
    assert (seen["ran_compiled"], seen["ran_compute_type"]) == ("false", "unknown")
    assert (imported["ran_compiled"], imported["audit"]) == ("unknown", "unknown")


def test_only_several_replicas_can_leave_their_agreement_unknown(tmp_path):
    rows = written(tmp_path, [make_record(), make_record(device="cpu-x2")])
    assert [row["ran_replicas_agree"] for row in rows] == ["", "unknown"]


def test_the_history_holds_each_epoch_as_it_was_stored(tmp_path):
    record = make_record(network='null],["a"')
    history = replace(record.history, loss=[1 / 3, None, -1e-9])
    records = [replace(record, history=history), make_untimed("failed", batch=64)]
    rows = written(tmp_path, records, table="history")
    assert [(row["epoch"], row["loss"] and float(row["loss"])) for row in rows] == [
        ("1", 1 / 3),
        ("2", ""),
        ("3", -1e-9),
    ]
    assert {(row["network"], row["record"]) for row in rows} == {('null],["a"', record.id)}


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    reason = '@SUM(A1), "quoted"\r\nand more'
    (row,) = written(tmp_path, [make_untimed("failed", reason)], labels={"mlp": "=1+1"})
    assert (row["label"], row["reason"]) == ("'=1+1, cpu, batch 32", f"'{reason}")


def test_a_progress_bar_in_a_reason_does_not_end_its_row(tmp_path):
    (row,) = written(tmp_path, [make_untimed("failed", "10%\r20%")], table="runs")
    assert row["reason"] == "10%\r20%"
