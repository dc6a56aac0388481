import json
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_generators_under_two_replicas_are_observed(tmp_path):
    out = tmp_path / "observed.json"
    subprocess.run([sys.executable, "-m", "trainmark.worker.keras.replica_rng", out], check=True)
    cases = {case["generator"]: case for case in json.loads(out.read_text())["cases"]}

    def seen(name):
        return cases[name]["replicas"], cases[name]["reproduced"]

    assert seen("Keras Dropout") == ("same", True)
    assert seen("made in the scope, seeded") == ("different", True)
    assert seen("made in the scope, unseeded") == ("different", False)
    assert seen("split, one a replica") == ("different", True)
