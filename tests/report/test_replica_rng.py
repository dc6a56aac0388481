import json

import pytest
from support.tables import read_table

from trainmark.paths import StudyFolder
from trainmark.report.replica_rng import write_table
from trainmark.spec.errors import UserError


def test_each_generator_gets_a_row_with_the_software_that_it_was_seen_under(tmp_path):
    cases = [
        {"generator": "Keras Dropout", "replicas": "same", "reproduced": True, "detail": ""},
        {"generator": "in_scope", "replicas": "refused", "reproduced": None, "detail": "No."},
    ]
    observed, folder = tmp_path / "observed.json", StudyFolder(tmp_path)
    observed.write_text(json.dumps({"software": {"keras": "3.16"}, "cases": cases}))
    write_table(observed, folder)
    assert [list(row.values()) for row in read_table(folder)] == [
        ["Keras Dropout", "same", "true", "", "keras 3.16"],
        ["in_scope", "refused", "", "No.", "keras 3.16"],
    ]
    assert r"in\_scope & refused" in (folder.tables / "summary.tex").read_text()
    assert "| Keras Dropout | same | yes |" in (folder.tables / "summary.md").read_text()


def test_a_damaged_observation_is_named(tmp_path):
    (tmp_path / "observed.json").write_text("{")
    with pytest.raises(UserError, match=r"observed\.json cannot be used"):
        write_table(tmp_path / "observed.json", StudyFolder(tmp_path))
