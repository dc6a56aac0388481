"""A fleet check says nothing of InfiniBand from links that were timed over TCP."""

from dataclasses import replace
from itertools import combinations

import pytest
from support.records import make_runs, make_study

from trainmark.paths import StudyFolder
from trainmark.records.record import Evidence, Machine
from trainmark.spec.run import Shape, Unit
from trainmark.tools.fleet.from_study import study_fleet


@pytest.fixture
def fleet(tmp_path):
    def read(transport, infiniband):
        settings = {"infiniband": infiniband} if infiniband else {}
        records = [
            replace(
                record,
                spec=replace(record.spec, shape=Shape("gpu", 1, 2, unit=Unit("pairs", pair))),
                evidence=Evidence(transport=transport(pair)),
                machine=Machine("A GPU", settings=settings),
            )
            for pair in combinations("abc", 2)
            for record in make_runs([10, 10.1], device="-".join(pair))
        ]
        make_study(tmp_path, records)
        return study_fleet(StudyFolder(tmp_path))

    return read


@pytest.mark.parametrize("infiniband", ["down", None])
def test_links_that_may_have_missed_infiniband_are_not_measured(fleet, infiniband):
    found = fleet(lambda _: "nccl Socket", infiniband)
    assert (found.groups, len(found.missing)) == ([], 3)
    assert "does not test InfiniBand" in found.missing[0].reason


@pytest.mark.parametrize("infiniband", ["none", "declined"])
def test_a_cluster_on_ethernet_is_checked_and_told_so(fleet, infiniband):
    found = fleet(lambda _: "nccl Socket", infiniband)
    assert (len(found.groups[0].units), found.missing) == (3, [])
    assert "timed over TCP, not InfiniBand: all of them." in found.notes[-1]


def test_a_link_that_alone_fell_back_to_tcp_is_compared_and_named(fleet):
    found = fleet(lambda pair: "nccl Socket" if pair == ("a", "c") else "nccl IB", "down")
    assert len(found.groups[0].units) == 3
    assert found.notes[-1].endswith("not InfiniBand: a+c.")
