"""What counts as a secret, and what becomes of it. Every secret here is made up."""

import base64
import html
import json
import os
import random
import re
import shlex
import string
from urllib.parse import quote, quote_plus

import pytest
from support.leaks import own_environment  # noqa: F401

from trainmark.spec.home import each_text, with_home, without_home
from trainmark.spec.secrets import ALIAS, Secrets, known_secrets, revealed

pytestmark = pytest.mark.usefixtures("own_environment")
KEY = "Zq7xMade4Up9Value"


@pytest.mark.parametrize(
    "name",
    shlex.split(
        "HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD DB_PASS OPENAI_KEY GH_PAT"
        " api_key apiKey args.hf_token env.CLIENT_SECRET --token --api-key --hf_hub_token --key"
        " --use-auth-token --wandb.api_key --passwd"
        " HF_TOKEN_2 LABEL_STUDIO_TOKEN --dataset-token"
    ),
)
def test_a_secret_is_told_by_its_name(name):
    alias = known_secrets().concealed(KEY, name)
    assert ALIAS.fullmatch(alias)
    assert revealed(alias) == KEY


@pytest.mark.parametrize(
    "words",
    [
        "TOKENIZERS_PARALLELISM=false MAX_TOKENS=512 max_tokens=100000000 USE_TOKEN=true API_KEY=1",
        "--tokenizer gpt2 --tokenizer-name=meta-llama/Llama-3.1-8B --max-new-tokens 1000000000",
        "--pad-token '<|endoftext|>' --eos_token=END_OF_TEXT --mask-token [MASK] --token cls",
        "--key input_ids --label-key class_2_label --sort_key=val/top1_acc --pass backward",
        "--token-file /run/secrets/hf --ssh-key ~/.ssh/id_rsa --credentials creds.json",
        "--use-auth-token --batch-size 1024 --token {token} --api-key=$API_KEY --ask-password no",
        "--data https://example.invalid:8080/a@b/c?page=2&sort=descending ssh://git@host/x.git",
        "--revision 0123456789abcdef0123456789abcdef01234567 --sigma 0.123456789 --author Jane_Doe",
        "--task risk-sk-learn-baseline-with-a-long-name --passes 10000000 --keypoints coco_17_body",
    ],
)
def test_harmless_settings_stay_as_they_are(words):
    assert known_secrets().concealed(shlex.split(words)) == shlex.split(words)
    assert known_secrets().filtered(words) == words


@pytest.mark.parametrize(
    "settings",
    [
        {"token": "a made, up $one"},
        {"api_key": 123456789},
        {"password": "swordfish"},
        {"secrets": {"hub": "madeupvalue"}},
        {"api_keys": ["madeupvalue"]},
        {"headers": {"Authorization": "Token madeupvalue"}},
        {"AWS_SECRET_ACCESS_KEY": f"/{KEY}/{KEY}"},
    ],
)
def test_a_telling_name_is_enough_whatever_the_value(settings):
    concealed = known_secrets().concealed(settings)
    assert ALIAS.search(str(concealed))
    assert not re.search("made|123456789|fish", str(concealed), re.IGNORECASE)


def test_an_ordinary_log_stays_as_it_is():
    log = (
        "step 10 | tokens/s: 123456789.5 | loss per token: 0.123456789 | next token: beautiful\n"
        "{'pad_token': '<pad>', 'eos_token_id': 50256, 'num_input_tokens_seen': 123456789012}\n"
        "KeyError: 'attention_mask' | Invalid token: signature expired | Basic configuration\n"
        '    url = "https://example.invalid/?token=" + os.environ["HF_TOKEN"]\n'
        "    login(token=os.environ['HF_TOKEN'], password=args.password)\n"
        "Missing key(s) in state_dict: encoder.layer.0.attention.self.key.weight\n"
    )
    assert known_secrets().filtered(log) == log


@pytest.mark.parametrize(
    "text",
    [
        f"postgres://me:{KEY}@db.invalid/x",
        f"redis://:a@b{KEY}@db.invalid",
        f"amqp://me:a/{KEY}@db.invalid",
        f"https://{KEY}@git.invalid/x.git",
        f"https://s3.invalid/x?X-Amz-Expires=60&X-Amz-Signature={KEY}&x=1",
        f"https://blob.invalid/x?sv=2020&amp;sig={KEY}%3D",
        f"Authorization: Bearer {KEY}",
        f"Namespace(lr=0.1, api_key='{KEY}')",
        f"['train.py', '--token', '{KEY}']",
        json.dumps(json.dumps({"auth": {"password": KEY}})),
        f"bash -c 'WANDB_API_KEY={KEY} python train.py'",
        f"using hf_{KEY * 2}.",
        f"ghp_{KEY * 2}ab",
        f"sk-proj-{KEY * 3}",
        f"eyJ{KEY}.eyJ{KEY}.{KEY}",
        f"-----BEGIN PRIVATE KEY-----\n{KEY * 3}\n{KEY}==\n-----END PRIVATE KEY-----",
    ],
)
def test_text_can_show_its_own_secret(text):
    assert KEY not in Secrets(frozenset()).filtered(text)
    concealed = Secrets(frozenset()).concealed(text)
    assert KEY not in concealed
    assert revealed(concealed) == text
    assert known_secrets().concealed(concealed) == concealed


def _latex(text):
    special = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    return "".join(special.get(c, f"\\{c}" if c in "&%$#_{}" else c) for c in text)


def test_a_known_secret_is_found_however_it_was_escaped():
    chance = random.Random(0)
    forms = [str, repr, ascii, json.dumps, html.escape, quote, quote_plus, shlex.quote, _latex]
    forms += [lambda s: json.dumps(json.dumps(s)), lambda s: repr(s.encode())]
    for _ in range(100):
        noise = ["".join(chance.choices(f"{string.punctuation} é😀", k=3)) for _ in range(2)]
        secret = os.environ["MY_SECRET"] = f"Zq7{noise[0]}Made4{noise[1]}Up9"
        for form in forms:
            text = known_secrets().filtered(f"before {form(secret)} after")
            assert text.startswith("before ")
            assert text.endswith(" after")
            assert "Made4" not in text, secret


def test_a_known_secret_is_found_in_base64_and_when_cut_short():
    os.environ["HF_TOKEN"] = KEY * 2
    for user in ("a", "ab", "abc"):
        encoded = base64.b64encode(f"{user}:{KEY * 2}".encode()).decode()
        assert len(known_secrets().filtered(encoded)) <= len("WITHHELD") + 12
    assert known_secrets().filtered(f"cut at {(KEY * 2)[:20]}") == "cut at WITHHELD"


@pytest.mark.parametrize(
    ("home", "text", "stored"),
    [
        ("/home/ann/", "/home/ann/x:/home/ann /home/anna", "<home>/x:<home> /home/anna"),
        ("/root", "file:///root/a /data/root /rootfs", "file://<home>/a /data/root /rootfs"),
        ("/", "/usr/lib a/b /", "/usr/lib a/b /"),
        ("/tmp", "/tmp/x", "/tmp/x"),
        ("/home/Zoë O'Neil", "--data=/home/Zoë O'Neil/x", "--data=<home>/x"),
    ],
)
def test_only_the_home_path_itself_is_marked(home, text, stored):
    os.environ["HOME"] = home
    assert without_home(text) == stored
    assert each_text({"a": [stored]}, with_home) == {"a": [text]}


def test_a_home_behind_a_link_is_marked_under_both_names(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "ann").symlink_to(tmp_path / "disk")
    os.environ["HOME"] = str(tmp_path / "ann")
    text = f"{tmp_path}/ann/a {tmp_path}/disk/a"
    assert known_secrets().filtered(text) == "~/a ~/a"
    assert with_home(without_home(text)) == text
