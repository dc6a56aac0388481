import pytest

from trainmark.parsing.hosts import host_names


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("gpu[08-10,12],big1", "gpu08 gpu09 gpu10 gpu12 big1"),
        ("n[9-11]", "n9 n10 n11"),
        ("r[1-2]n[01-02].ib", "r1n01.ib r1n02.ib r2n01.ib r2n02.ib"),
        ("a, b\nc a", "a b c"),
        (["a[1,3]", "b"], "a1 a3 b"),
    ],
)
def test_a_list_of_hosts_is_expanded_as_slurm_does(given, names):
    assert host_names(given) == names.split()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("n[1-3", "no list of nodes"),
        ("", "no list of nodes"),
        ([7], "no list of nodes"),
        ("n[3-1]", "no rising range"),
        ("n[a-c]", "no rising range"),
        ("r[0-99999]n[0-99999]", "over 100,000 nodes"),
    ],
)
def test_a_mistake_in_it_is_named(given, said):
    with pytest.raises(ValueError, match=said):
        host_names(given)
