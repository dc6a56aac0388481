import re

import pytest

from trainmark.paths import ASSETS
from trainmark.spec.errors import UserError
from trainmark.study import config
from trainmark.study.load import parse_overrides

CLEAN = """\
run: mine
studies:
  mine:
    dataset: fashion-mnist-sample
    grid: {network: [mlp], device: [cpu, gpu], batch: [128], jit: [false, true]}
    optimizer: {name: sgd, learning_rate: 0.001}
    epochs: 2
"""


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("[128]", "128"),
        CLEAN.replace("[128]", '"128"'),
        CLEAN.replace("[128]", "[128, 128.0]"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("gpu", "GPU").replace("sgd", "SGD").replace("mlp", "MLP"),
        CLEAN.replace("[false, true]", "[off, on]"),
        CLEAN.replace("[cpu, gpu]", '"cpu, gpu"'),
        CLEAN.replace("learning_rate", "Learning-Rate"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        CLEAN + "    exclude:\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        ("# café\n" + CLEAN).encode(),
    ],
)
def test_a_config_as_people_type_it_gives_the_same_runs(resolve, typed):
    assert [spec.key for spec in resolve(typed).specs] == [s.key for s in resolve(CLEAN).specs]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epocs", "study 'mine': unknown key 'epocs'. Did you mean 'epochs'?"),
        ("batch", "bach", "study 'mine', grid: unknown key 'bach'. Did you mean 'batch'?"),
        ("mlp", "mpl", "study 'mine', grid.network: unknown network 'mpl'. Did you mean 'mlp'?"),
        ("gpu]", "gpus]", "grid.device: unknown device 'gpus'. Did you mean 'gpu'?"),
        ("-sample", "-sampel", "unknown dataset 'fashion-mnist-sampel'. Did you mean"),
        ("run: mine", "run: quik", "run: unknown study 'quik'. Did you mean 'quick'?"),
        ("sgd", "adamx", "study 'mine', optimizer.name: unknown value 'adamx'. Did you mean"),
        ("epochs: 2", "epochs: 2\n    epochs: 3", "line 8: duplicate key 'epochs' in studies.mine"),
        ("[128]", "[0]", "study 'mine', grid.batch: 0 is not positive"),
        ("[128]", "[-4]", "study 'mine', grid.batch: -4 is not positive"),
        ("[128]", "[true]", "study 'mine', grid.batch: true is not a number"),
        ("[128]", "[1.5]", "study 'mine', grid.batch: 1.5 does not fit"),
        ("[128]", "[4096]", "study 'mine', grid.batch: 4096 exceeds the 3000 training samples"),
        ("gpu], batch: [128]", "cpu-x2], batch: 33", "33 does not divide by the 2 replicas"),
        ("epochs: 2", "epochs: 2\n    steps: 9", "study 'mine': has both epochs and steps"),
        ("epochs: 2", "seed: 2", "Set exactly one of epochs, steps, seconds"),
        ("epochs: 2", "epochs: 2\n    exclude: {batch: 64}", "exclude: {batch: 64} matches no"),
        ("epochs: 2", "epochs: 2\n    exclude: {batch: 128}", "leaves the grid empty"),
        ("epochs: 2", "epochs: 2\n    baseline: {device: tpu}", "baseline: {device: tpu} matches"),
        ("[mlp]", "[]", "study 'mine', grid.network: it has no values, so the grid is empty"),
        ("  mine:", "  ../up:", "'../up' is not safe as a folder name"),
        ("0.001", ".nan", "study 'mine', optimizer.learning_rate: nan"),
        ("    epochs", "\tepochs", "line 7: not valid YAML: found a tab"),
    ],
)
def test_bad_config_gets_one_line_that_names_the_cause(resolve, old, new, message):
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        resolve(CLEAN.replace(old, new))
    assert "\n" not in str(raised.value)


def test_a_later_file_can_replace_a_length_and_clear_a_baseline(resolve):
    study = resolve("studies: {quick: {steps: 7, baseline: null}}")
    training = study.specs[0].training
    assert (training.steps, training.epochs, study.baseline) == (7, None, {})


def test_command_line_values_reach_inside_the_config(resolve):
    study = resolve(**parse_overrides(["studies.quick.grid.batch=[64]", "results=elsewhere"]))
    assert {spec.cell.batch for spec in study.specs} == {64}
    assert study.folder.root.parts == ("elsewhere", "quick")


def test_the_reference_explains_every_key():
    reference = (ASSETS / "config/README.md").read_text()
    schema = config.Config.model_json_schema()
    parts = schema, *schema["$defs"].values()
    keys = {key for part in parts for key in part.get("properties", ())}
    assert {"run", "drop_after", "mem_mb"} <= keys
    assert {key for key in keys if not re.search(rf"`(\w+\.)?{key}`", reference)} == set()


def test_a_config_that_is_not_unicode_is_refused_at_its_line(resolve):
    with pytest.raises(UserError, match=r"\.yaml: line 2 is not valid UTF-8"):
        resolve(f"\n# café\n{CLEAN}".encode("cp1252"))
