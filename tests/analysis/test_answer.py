import re
from dataclasses import replace

from support.records import (
    make_entry,
    make_fingerprint,
    make_imported,
    make_record,
    make_runs,
    make_study,
)

from trainmark.analysis.answer import answers
from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise


def answer(tmp_path, records, unrun=(), **manifest):
    (found,) = answers(summarise(load_results(make_study(tmp_path, records, unrun, **manifest))))
    return " ".join(found.paragraphs)


def reaching(records, *accuracies):
    return [replace(r, history=replace(r.history, val_accuracy=list(accuracies))) for r in records]


def test_it_names_a_clear_best_and_its_lead(tmp_path):
    records = make_runs([20, 20, 20]) + make_runs([10, 10, 10], device="gpu")
    text = answer(tmp_path, records, baseline={"device": "cpu"})
    assert text.startswith(
        "The best throughput is 3,200 samples/s [3,200, 3,200], with gpu, batch 32."
    )
    assert "2.00\u00d7 [2.00, 2.00] the speed of its baseline, cpu, batch 32." in text
    assert "Every other setting is clearly slower." in text


def test_doubt_is_said_first_and_is_no_tie(tmp_path):
    records = make_runs([20, 20, 20]) + make_runs([10, 10, 10], device="gpu")
    records += make_runs([9, 13, 11], device="tpu")
    text = answer(tmp_path, records, baseline={"device": "tpu"})
    assert text.startswith(
        "The runs cannot tell which of 2 settings has the best throughput: gpu, batch 32; tpu, "
    )
    assert " tie" not in text
    assert "from 3,200 samples/s [3,200, 3,200] to 2,900 samples/s [" in text
    assert text.endswith("is clearly slower than gpu, batch 32.")
    assert "\u00d7" not in text


def test_only_a_difference_that_is_shown_to_be_small_is_a_tie(tmp_path):
    close = make_runs([10, 10.01, 10, 10.02] * 2) + make_runs([10.01, 10.02, 10, 10] * 2, jit=True)
    text = answer(tmp_path / "two", close)
    assert text.startswith("2 settings tie for the best throughput, within 2%")
    text = answer(tmp_path / "three", close + make_runs([9.8, 10.4] * 4, device="gpu"))
    assert text.startswith("The runs cannot tell which of 3 settings")
    assert re.search(r"The first ties with cpu[^;]*, within 2%\.", text)


def test_the_best_time_to_target_is_told_apart_from_the_best_throughput(tmp_path):
    large = reaching(make_runs([40, 40], batch=256), 0.1, 0.2, 0.9)
    text = answer(
        tmp_path, reaching(make_runs([10, 10]), 0.9, 0.9, 0.9) + large, target_accuracy=0.8
    )
    throughput, to_target = text.split("The best time to 0.8 test accuracy")
    assert "with cpu, batch 256." in throughput
    assert "with cpu, batch 32; 2 of 2 runs reached it." in to_target


def test_a_setting_that_reaches_the_target_only_by_luck_does_not_win(tmp_path):
    lucky, unlucky = make_runs([1, 1], device="gpu")
    records = [*make_runs([10, 10]), lucky, *reaching([unlucky], 0.1, 0.1, 0.1)]
    text = answer(tmp_path, records, target_accuracy=0.7)
    assert "always reached it is 2.56 s [2.56, 2.56], with cpu" in text


def test_a_fast_cell_that_is_wrong_or_invalid_is_not_the_answer(tmp_path):
    wrong = make_record(1, device="gpu", fingerprint=make_fingerprint(2))
    text = answer(tmp_path, [make_record(), wrong, make_record(1, device="tpu", status="invalid")])
    assert "samples/s, with cpu, batch 32." in text
    assert "disagree in the equivalence audit: gpu, batch 32." in text


def test_one_run_a_setting_claims_no_clear_winner(tmp_path):
    records = [make_imported([99.0, 30.0]), make_imported([99.0, 10.0], device="gpu")]
    text = answer(tmp_path, records, target_accuracy=0.99)
    assert "shortest epoch takes 10.0 s, with gpu" in text
    assert "no other is shown to be slower" in text
    assert "0.99 test accuracy was not reached" in text


def test_a_network_with_no_measurement_says_so(tmp_path):
    assert answer(tmp_path, [], [make_entry()]) == "No setting has a timing to compare."
