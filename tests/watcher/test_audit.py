"""The audit of scripts, on the planted bugs and harmless changes of its benchmark."""

import json
import subprocess
import sys

import pytest

from trainmark.paths import ASSETS

pytestmark = pytest.mark.slow
SAID = {
    "mask": "its model gets no `attention_mask`",
    "undivided": "all gradients are 4.0 times as large",
    "frozen-layer": "The gradients of `encoder.norm` are missing",
    "label-shift": "All gradients differ",
    "rate": "The learning rate of all parameters is 0.0006",
    "no-zero-grad": "Is zero_grad missing?",
    "eval-mode": "is in eval() mode",
    "dropout-rate": "All gradients differ",
    "half-batch": "The batches differ",
    "two-ranks unsynced": "Its ranks make different updates",
}
HARMLESS = ("attention-kernel", "fused", "workers", "bfloat16", "accumulation", "two-ranks")
HARMLESS += ("scaler fused", "two-optimizers", "other-shuffle")


@pytest.fixture(scope="module")
def audits():
    command = [sys.executable, "-m", "benchmarks.script_audit", "text", *SAID, *HARMLESS]
    return json.loads(subprocess.check_output([*command, "other-order"], cwd=ASSETS))


@pytest.mark.parametrize("bug", SAID)
def test_a_bug_is_named(audits, bug):
    assert audits[bug]["verdict"] == "disagrees"
    assert SAID[bug] in audits[bug]["detail"]


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_agrees(audits, change):
    assert audits[change]["verdict"] == "agrees", audits[change]["detail"]


def test_data_in_another_order_is_unknown_and_says_why(audits):
    assert audits["other-order"]["verdict"] == "unknown"
    assert "order" in audits["other-order"]["detail"]
