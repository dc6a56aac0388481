def log(*losses):
    return "epoch,loss,score\n" + "".join(f"{n},{loss},0.5\n" for n, loss in enumerate(losses))


def repeats(runs):
    return {run.record.spec.repeat: run.record.history.loss for run in runs}


def test_runs_that_begin_alike_stay_apart_and_each_grows_on_its_own(runs_after):
    assert repeats(runs_after(log(4), log(4, 3), log(4, 2), log(4))) == {0: [4, 3], 1: [4, 2]}
    runs = runs_after(log(4, 2, 1), log(4, 2), log(5))
    assert repeats(runs) == {0: [4, 3], 1: [4, 2, 1], 2: [5]}


def test_reading_more_columns_of_the_same_file_replaces_its_record(runs_after):
    runs_after(log(4, 3))
    (run,) = runs_after(log(4, 3), pairs=["column.val_accuracy=score"])
    assert (run.accuracy, run.record.spec.repeat) == (0.5, 0)
    (run,) = runs_after(log(4, 3))
    assert run.accuracy == 0.5


def test_the_same_history_in_another_cell_is_pointed_out(runs_after, capsys):
    runs_after(log(4, 3))
    assert len(runs_after(log(4, 3), pairs=["jit=true"])) == 2
    assert capsys.readouterr().out.count("The same history is also") == 1
