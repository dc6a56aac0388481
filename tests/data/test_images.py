import shutil

import numpy as np
import pytest
from PIL import Image
from support.datafiles import read, refusal

SHADES = {"car": 10, "ship": 120, "train": 240}


def draw(path, shade=0, size=(5, 4), mode="L", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).convert(mode).save(path, **options)


def classes_in(folder, each=5):
    for name, shade in SHADES.items():
        for number in range(each):
            draw(folder / name / f"{number}.png", shade)
    return folder


def assert_labelled(arrays):
    for split in ("train", "test"):
        shades = np.array(list(SHADES.values()))[arrays[f"y_{split}"]]
        assert np.array_equal(arrays[f"x_{split}"][:, 0, 0, 0], shades)


def test_folders_are_classes_in_sorted_order_and_clutter_is_passed_over(tmp_path):
    spec, arrays = read(folder := classes_in(tmp_path / "photos"))
    assert (spec.input_shape, spec.classes, spec.train_samples) == ((4, 5, 1), 3, 12)
    assert_labelled(arrays)
    draw(folder / ".ipynb_checkpoints" / "0.png")
    (folder / "car" / "Thumbs.db").write_text("")
    (folder / "car" / "._0.png").write_text("")
    (folder / "car" / "up").symlink_to(folder)
    assert read(folder)[0] == spec
    (folder / "car" / "up").unlink()
    shutil.make_archive(str(folder), "zip", tmp_path, "photos")
    assert read(tmp_path / "photos.zip")[0] == spec


@pytest.mark.parametrize("held_out", ["test", "Val"])
def test_a_given_split_is_kept_and_its_classes_are_mixed(tmp_path, held_out):
    classes_in(tmp_path / "photos" / "train")
    classes_in(tmp_path / "photos" / held_out, each=2)
    spec, arrays = read(tmp_path / "photos")
    assert (spec.train_samples, spec.test_samples) == (15, 6)
    assert arrays["y_train"].tolist() != sorted(arrays["y_train"])
    assert_labelled(arrays)


def test_mixed_sizes_need_image_size_and_mixed_modes_become_colour(tmp_path):
    folder = classes_in(tmp_path / "photos")
    draw(folder / "car" / "big.BMP", SHADES["car"], (9, 7), "RGB")
    assert "car/0.png is 4x5 and car/big.BMP is 7x9. Set image_size" in refusal(folder)
    spec, arrays = read(folder, image_size=[2, 3])
    assert spec.input_shape == (2, 3, 3)
    assert_labelled(arrays)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    folder = tmp_path / "photos"
    turned = Image.Exif()
    turned[0x0112] = 6
    draw(folder / "a" / "turned.png", 7, (4, 5), exif=turned)
    for name, image in {
        "b": Image.fromarray(np.full((4, 5), 0x8000, np.uint16)),
        "c": Image.new("LA", (5, 4), (0, 0)),
    }.items():
        (folder / name).mkdir()
        image.save(folder / name / "0.png")
    _, arrays = read(folder, test_fraction=0)
    shades = arrays["x_train"][np.argsort(arrays["y_train"]), 0, 0, 0]
    assert shades.tolist() == pytest.approx([7 / 255, 0x8000 / 0xFFFF, 1])


def test_a_broken_or_misplaced_image_is_named(tmp_path):
    folder = classes_in(tmp_path / "photos")
    (folder / "ship" / "1.png").write_bytes((folder / "ship" / "0.png").read_bytes()[:45])
    assert "ship/1.png cannot be read as an image" in refusal(folder)
    draw(folder / "stray.png")
    assert "stray.png is in no class's folder" in refusal(folder)
    classes_in(tmp_path / "split" / "train")
    draw(tmp_path / "split" / "test" / "Car" / "0.png")
    assert "the test split has the class 'Car'" in refusal(tmp_path / "split")
