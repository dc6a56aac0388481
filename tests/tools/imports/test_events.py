import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from trainmark.spec.errors import UserError


def write(folder, scalars, opened=1000):
    """`scalars` are a tag, a step and a value, written a second apart."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{opened}"
    with path.open("wb") as stream:
        writer = RecordWriter(stream)
        writer.write(Event(wall_time=opened, file_version="brain.Event:2").SerializeToString())
        for number, (tag, step, value) in enumerate(scalars, 1):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            event = Event(wall_time=opened + number, step=step, summary=summary)
            writer.write(event.SerializeToString())
    return path


def epochs(numbers, accuracy=0.88):
    return [each for n in numbers for each in [("loss", n, 5 - n), ("val/acc", n, accuracy)]]


def test_steps_that_count_epochs_are_timed_by_the_clock(read, tmp_path):
    record, said = read(write(tmp_path / "run", epochs([0, 1, 2])))
    assert (record.history.epoch_s, record.history.val_accuracy) == ([2] * 3, [0.88] * 3)
    assert record.origin.includes_evaluation
    assert "gaps between its events" in said


def test_a_loss_by_batch_goes_with_a_validation_by_epoch(history, tmp_path):
    scalars = [("Loss/train", step, 9 - step) for step in range(6)]
    scalars[3:3] = [("Accuracy/val", 0, 50)]
    found = history(write(tmp_path, [*scalars, ("Accuracy/val", 1, 75)]))
    assert (found.loss, found.val_accuracy, found.epoch_s) == ([8, 5], [0.5, 0.75], [4, 4])


def test_bare_steps_are_asked_about(read, history, tmp_path):
    path = write(tmp_path, [("loss", step, 5 - step / 10) for step in (10, 20, 30, 40)])
    with pytest.raises(UserError, match="--set steps_per_epoch=N"):
        read(path)
    found = history(path, "steps_per_epoch=20")
    assert (found.loss, found.epoch_s) == ([3.5, 1.5], [2, 2])


def test_a_resumed_run_is_joined_without_its_down_time(read, tmp_path):
    first = write(tmp_path, epochs([0, 1, 2], 0.5))
    write(tmp_path, epochs([2, 3]), opened=9000)
    record, said = read(tmp_path)
    assert (record.history.val_accuracy, record.history.epoch_s) == (
        [0.5, 0.5, 0.88, 0.88],
        [2] * 4,
    )
    assert "done again after resuming" in said
    assert "name the folder" in read(first)[1]


def test_two_runs_are_never_joined(read, tmp_path):
    write(tmp_path / "a", epochs([0, 1]))
    write(tmp_path / "b", epochs([0, 1]))
    with pytest.raises(UserError, match="events of 2 runs"):
        read(tmp_path)
    write(tmp_path / "a", epochs([0, 1], 0.5), opened=9000)
    with pytest.raises(UserError, match="start again"):
        read(tmp_path / "a")


def test_the_folders_of_add_scalars_are_one_run(history, tmp_path):
    write(tmp_path / "Loss_train", [("Loss", 0, 2.5), ("Loss", 1, 1.5)])
    write(tmp_path / "Loss_val", [("Loss", 0, 2.6), ("Loss", 1, 1.7)])
    assert (history(tmp_path).loss, history(tmp_path).val_loss) == ([2.5, 1.5], [2.6, 1.7])


def test_a_cut_file_is_read_to_its_cut_and_a_damaged_one_is_refused(read, tmp_path):
    path = write(tmp_path, epochs([0, 1, 2]))
    content = path.read_bytes()
    path.write_bytes(content[:-5])
    record, said = read(path)
    assert record.history.val_accuracy == [0.88, 0.88, None]
    assert "unfinished last event" in said
    path.write_bytes(content.replace(b"loss", b"lost"))
    with pytest.raises(UserError, match="is damaged"):
        read(path)


def test_a_folder_without_scalars_is_refused(read, tmp_path):
    with pytest.raises(UserError, match="no TensorBoard event files"):
        read(tmp_path)
    with pytest.raises(UserError, match="no scalars"):
        read(write(tmp_path, []))
