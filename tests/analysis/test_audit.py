import pytest
from support.records import make_fingerprint, make_record, make_runs, make_study
from support.tables import summary_rows

from trainmark.records.record import Nudged


def audits(tmp_path, records):
    return [row.audit for row in summary_rows(make_study(tmp_path, records)).values()]


@pytest.mark.parametrize(
    ("fingerprint", "what"),
    [
        (make_fingerprint(2.0), "gradients: relative error 1,"),
        (make_fingerprint(loss=2.31), "loss"),
        (make_fingerprint(weights=[1.0, -2.0, 3.1]), "initial weights"),
        (make_fingerprint(gradient_norms=[2.0, 1.2, 1e-7]), "gradient norm of variable 2"),
        (make_fingerprint(gradient=[1e308, -1e308, 1e308, 1e308]), "gradients"),
    ],
)
def test_the_cell_that_differs_from_the_plainest_is_named_with_what_differs(
    tmp_path, fingerprint, what
):
    odd = make_record(device="cpu-x2", fingerprint=fingerprint)
    found = audits(tmp_path, [odd, make_record(jit=True), make_record()])
    assert [audit.verdict for audit in found] == ["disagrees", "agrees", "agrees"]
    assert f"from mlp-cpu-b32 in its {what}" in found[0].detail


def test_a_gradient_that_is_only_rounding_raises_no_alarm(tmp_path):
    noisy = make_fingerprint(gradient_norms=[2.0, 1.0, 5e-6])
    found = audits(tmp_path, [make_record(), make_record(jit=True, fingerprint=noisy)])
    assert found[1].verdict == "agrees"


@pytest.mark.parametrize(
    "axes", [{"precision": "mixed_bfloat16"}, {"precision": "mixed_float16"}, {"device": "tpu"}]
)
def test_low_precision_is_allowed_what_float32_is_not_but_no_summed_gradients(tmp_path, axes):
    records = [
        make_record(),
        make_record(loop="fit", fingerprint=make_fingerprint(1.1)),
        make_record(fingerprint=make_fingerprint(1.1), **axes),
        make_record(loop="fit", fingerprint=make_fingerprint(2), **axes),
    ]
    verdicts = [audit.verdict for audit in audits(tmp_path, records)]
    assert verdicts[1:] == ["disagrees", "agrees", "disagrees"]


@pytest.mark.parametrize(
    "other",
    [
        {"fingerprint": None},
        {"fingerprint": make_fingerprint(batch="other samples")},
        {"fingerprint": make_fingerprint(gradient=[1.0])},
        {"network": "cnn10"},
        {"batch": 64},
        {"repeat": 1},
    ],
)
def test_without_a_comparable_partner_the_verdict_is_unknown(tmp_path, other):
    found = audits(tmp_path, [make_record(), make_record(jit=True, **other)])
    assert [audit.verdict for audit in found] == ["unknown", "unknown"]


def test_one_round_that_disagrees_is_enough(tmp_path):
    odd = [make_record(jit=True), make_record(repeat=1, jit=True, fingerprint=make_fingerprint(2))]
    assert audits(tmp_path, make_runs([1, 1]) + odd)[1].verdict == "disagrees"


def test_a_speedup_of_or_over_a_cell_that_disagrees_is_marked(tmp_path):
    block = make_record(rnn_kernel="block", fingerprint=make_fingerprint(2.3))
    records = [make_record(rnn_kernel="generic"), make_record(), block]
    for baseline, marked in ("generic", [False, False, True]), ("block", [True, True, False]):
        folder = make_study(tmp_path / baseline, records, baseline={"rnn_kernel": baseline})
        rows = summary_rows(folder).values()
        assert [row.speedup_notes == ["a side disagrees in the audit"] for row in rows] == marked


@pytest.mark.parametrize(
    ("scale", "by_rounding", "verdict"),
    [
        (1.02, 1.01, "agrees"),
        (1.25, 1.01, "disagrees"),
        (1.25, 1.1, "agrees"),
        (0.5, 1.1, "disagrees"),
        (1.9, 1.5, "unknown"),
        (9.0, 1.5, "disagrees"),
    ],
)
def test_bfloat16_is_allowed_what_rounding_was_seen_to_do(tmp_path, scale, by_rounding, verdict):
    moved = make_fingerprint(scale * by_rounding)
    nudged = [Nudged(moved.loss, moved.gradient, moved.gradient_norms)] * 3
    low = make_record(
        precision="mixed_bfloat16", fingerprint=make_fingerprint(scale, nudged=nudged)
    )
    assert audits(tmp_path, [make_record(), low])[1].verdict == verdict


@pytest.mark.parametrize(
    ("scale", "jumps", "verdict"),
    [(1.0, 1, "agrees"), (1.12, 1, "unknown"), (1.12, 8, "disagrees"), (1.4, 1, "disagrees")],
)
def test_a_gap_that_one_flipped_relu_may_explain_is_unknown(tmp_path, scale, jumps, verdict):
    plain = make_fingerprint(scale)
    turned = [plain.gradient[0] + 0.6, *plain.gradient[1:]]
    gradients = [turned] * jumps + [plain.gradient] * (8 - jumps)
    nudged = [Nudged(plain.loss, each, plain.gradient_norms) for each in gradients]
    low = make_record(precision="bfloat16", fingerprint=make_fingerprint(scale, nudged=nudged))
    assert audits(tmp_path, [make_record(), low])[1].verdict == verdict


def test_a_gradient_that_rounding_happened_to_lengthen_raises_no_alarm(tmp_path):
    usual = make_fingerprint(1.5)
    nudged = [Nudged(usual.loss, usual.gradient, usual.gradient_norms)] * 3
    low = make_record(precision="mixed_bfloat16", fingerprint=make_fingerprint(2.8, nudged=nudged))
    assert audits(tmp_path, [make_record(), low])[1].verdict == "unknown"
