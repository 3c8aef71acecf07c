"""A secret reaches the recipe in every process, and no byte that is written or printed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray

import unbroken
from tests.launch.test_torchrun import agents_store
from tests.support.processes import Process, command, run_command
from tests.support.runs import bits
from unbroken import InputError
from unbroken.credentials import is_credential, redacted
from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.connection import connect

GATED = Path(__file__).with_name("gated.py")
CANARY = "c4nary"
TOKEN, KEY, OTHER = (f"made-up-{CANARY}-{name}" for name in ("token", "key", "other"))
GIVEN = {"gate_token": TOKEN, "store": {"keys": [KEY]}, "notes": "notes"}
WORDS = [f"gate_token={TOKEN}", f"store={{keys: [{KEY}]}}", "notes=notes"]
ISSUED = "hf_" + "madeUp0" * 5


@pytest.fixture(autouse=True)
def _recipe():
    shutil.copy(GATED, "gated.py")


def noted():
    """What each process got since the last call."""
    notes = [json.loads(file.read_text()) for file in Path("notes").iterdir()]
    shutil.rmtree("notes")
    return [[text[::-1] for text in note] for note in notes]


def leaks(*folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [str(file) for file in files if CANARY.encode() in file.read_bytes()]


def test_every_command_takes_a_secret_again_and_none_stores_it(monkeypatch, capsys):
    unbroken.train("gated.py", GIVEN, run_dir="run", local=True, stop_at=1)
    assert noted() == [[TOKEN, KEY]]
    for attempt in (
        lambda: unbroken.resume("run", local=True),
        lambda: unbroken.train("gated.py", run_dir="run", local=True),
        lambda: unbroken.evaluate("run"),
    ):
        with pytest.raises(InputError, match="Set GATE_TOKEN and STORE__KEYS__0 in the env"):
            attempt()

    changed = {"gate_token": OTHER, "store": {"keys": [KEY, OTHER]}, "lr": 0.1}
    for stop_at in (2, 3):  # a scheduler may repeat the command
        unbroken.resume("run", changed, change=True, local=True, stop_at=stop_at)
        assert noted() == [[OTHER, KEY, OTHER]]
    unbroken.sample("run", {"gate_token": TOKEN, "store": {"keys": [KEY]}}, out="samples.png")
    assert noted() == [[TOKEN, KEY]]

    for name, value in {
        "GATE_TOKEN": TOKEN,
        "STORE__KEYS__0": OTHER,
        "STORE__KEYS__1": KEY,
    }.items():
        monkeypatch.setenv(name, value)
    for use in (lambda run: unbroken.resume(run, local=True), unbroken.load_model):
        use("run")
        assert noted() == [[TOKEN, OTHER, KEY]]
    with pytest.raises(InputError, match="store: ") as refusal:
        unbroken.resume("run", {"store": {"bucket": "c", "keys": [KEY]}}, local=True)
    unbroken.export("run", "weights.safetensors")
    printed = command("report", "run", "--out", "report.html").succeeds()
    printed += command("status", "run", "--json").succeeds() + "".join(capsys.readouterr())
    assert not leaks(".")
    assert CANARY not in printed + str(refusal.value)
    assert "Changed gate_token" not in printed

    unbroken.train("gated.py", {"changes": {1: {"lr": 0.1}}}, run_dir="straight", local=True)
    assert bits("run") == bits("straight")


@pytest.mark.parametrize(
    "word",
    [
        f"gate_token=wrong-{CANARY}",
        f"gate_token=[{CANARY}",
        f"store={{keys: {KEY}}}",
        f"changes={{2: {{gate_token: {TOKEN}}}}}",
        f"label=again-{TOKEN}",
        "blurts=true",
    ],
)
def test_no_error_quotes_a_secret(word):
    process = command("train", "gated.py", *WORDS, word, "--local", "--run-dir", "run")
    assert process.wait() == (1 if word == "blurts=true" else 2), process.output
    assert CANARY not in process.output
    assert not leaks(".")


def test_a_sweep_gives_its_trials_the_secret(without_ray, monkeypatch, capsys):
    space = {"recipe": "gated.py", "space": {"lr": [0.1]}, "settings": {"notes": "notes"}}
    unbroken.sweep(space, {"gate_token": TOKEN}, run_dir="sweep")
    assert noted() == [[TOKEN]]
    with pytest.raises(InputError, match="Set GATE_TOKEN"):
        unbroken.sweep(space, {"lr": [0.1, 0.2]}, run_dir="sweep")
    monkeypatch.setenv("GATE_TOKEN", OTHER)
    unbroken.sweep(space, {"lr": [0.1, 0.2]}, run_dir="sweep")
    assert noted() == [[OTHER]]
    with pytest.raises(InputError, match="cannot be swept"):
        unbroken.sweep(space | {"space": {"gate_token": [TOKEN, OTHER]}})
    with pytest.raises(InputError, match="label holds credentials"):
        unbroken.sweep(space | {"space": {"label": ["a", ISSUED]}}, run_dir="refused")
    assert not Path("refused").exists()
    assert not leaks(".")
    assert CANARY not in "".join(capsys.readouterr())


def test_under_torchrun_the_other_ranks_get_rank_0s_secret():
    place = ["microbatches=2", "--run-dir", "run"]
    with agents_store() as start:
        words = [["train", "gated.py", *own, *place] for own in (WORDS, [])]
        ranks = [start(rank, 2, run_command, own) for rank, own in enumerate(words)]
        assert CANARY not in "".join(rank.succeeds() for rank in ranks)
    assert noted() == [[TOKEN, KEY]] * 2
    assert not leaks(".")


def work_on_a_private_ray():
    with connect(None, 3, print):
        unbroken.train("gated.py", GIVEN, run_dir="run", workers=2)
        assert noted() == [[TOKEN, KEY]] * 2
        axes = {"blurts": [False, True], "lr": [1e-3, 2e-3]}  # a free option alone trains once
        space = {"recipe": "gated.py", "space": axes, "paired": [[*axes]], "concurrency": 1}
        unbroken.sweep(space, GIVEN, run_dir="sweep")
        assert {tuple(note) for note in noted()} == {(TOKEN, KEY)}
        scratch = Path(private.session_folder()).parents[1]
        assert scratch.stat().st_mode & 0o777 == 0o700
        assert not leaks(".", scratch)
        assert CANARY not in str(ray._private.state.jobs())


@pytest.mark.ray
@pytest.mark.thorough
def test_on_a_private_ray(monkeypatch):
    """In a process whose own command line has the secret, since Ray notes that of its drivers."""
    monkeypatch.setenv("GATE_TOKEN", TOKEN)
    script = f"from {__name__} import work_on_a_private_ray as work; work()"
    root = str(Path(__file__).parents[2])
    output = Process(execute, [sys.executable, "-c", script, *WORDS], root).succeeds()
    assert "The gate has refused" in output
    assert CANARY not in output


def execute(words, root):
    os.execve(words[0], words, os.environ | {"PYTHONPATH": f"{root}/platform:{root}"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hf_token", "abc"),
        ("openaiApiKey", "abc"),
        ("X-Api-Key", "abc"),
        ("Authorization", "Basic abc"),
        ("aws_secret_access_key", "a/b+c"),
        ("db_password", "abc"),
        ("token", "0123456789abcdef0123456789"),
        ("base", ISSUED),
        ("flags", "--key sk-proj-" + "madeUp0" * 4),
        ("id", "AKIA" + "MADEUP00" * 2),
        ("data", "s3://name:12/abc@bucket/x"),
        ("data", "https://abc@127.0.0.1/repo"),
        ("data", "https://127.0.0.1/x?X-Goog-Signature=abc"),
        ("data", "https://127.0.0.1/x?sv=2&sig=abc"),
        ("dsn", "host=x password=abc"),
        ("args", "--password=abc"),
        ("headers", "Authorization: Basic " + "bWFkZXVw" * 2),
        ("hook", "hooks.slack.com/services/T0/B0/" + "madeUp0" * 4),
    ],
)
def test_what_is_plainly_a_credential(name, text):
    assert is_credential(name, text)
    assert is_credential(name, "") is False
    assert redacted(text) != text or not is_credential("", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer", "bytes"),
        ("max_tokens", "2e9"),
        ("pad_token", "<|reserved_special_token_250|>"),
        ("placeholder_token", "sks"),
        ("token", "<cat-toy>"),
        ("session_token", "[SESSION]"),
        ("key", "model.diffusion_model.input_blocks.0"),
        ("cache_key", "0123456789abcdef0123456789abcdef"),
        ("revision", "0123456789abcdef0123456789abcdef01234567"),
        ("image_key", "jpg"),
        ("license_key", "license"),
        ("account_key", "account_id"),
        ("data", "https://127.0.0.1/d.tar?key=train"),
        ("hint", "hf_" + "x" * 34),
        ("api_key", "EMPTY"),
        ("api_key_env", "MY_KEY"),
        ("credentials", "~/keys/service.json"),
        ("name", "sk-learn-baseline-with-a-long-name-2"),
        ("data", "gs://anonymous@bucket/a@b?scheme=http"),
        ("data", "ssh://git@127.0.0.1/repo"),
        ("data", "https://127.0.0.1:8000/a@main?tokenizer=gpt2&max_tokens=3&monkey=1"),
    ],
)
def test_what_is_not(name, text):
    assert not is_credential(name, text)


@pytest.mark.parametrize(
    "arguments",
    [
        {"settings": {"label": ISSUED}},
        {"settings": {"splits": {"train": ["a", f"s3://name:{CANARY}@bucket/x"]}}},
        {"settings": {"data": f"https://127.0.0.1/x?X-Amz-Signature={CANARY}"}},
        {"init_from": f"s3://bucket/x?X-Amz-Signature={CANARY}"},
        {"run_dir": f"s3://bucket/x?X-Amz-Signature={CANARY}"},
    ],
    ids=str,
)
def test_other_credentials_are_refused(arguments):
    with pytest.raises(InputError, match=r"credentials.*environment") as refusal:
        unbroken.train("gated.py", local=True, **arguments)
    assert CANARY not in str(refusal.value)
    assert not Path("runs").exists()


@pytest.mark.parametrize("text", [TOKEN, ISSUED])
def test_a_secret_in_a_module_is_not_copied_into_the_run(text):
    Path("keyring_of_mine.py").write_text(f"TOKEN = {text!r}")
    Path("gated.py").write_text(f"{Path('gated.py').read_text()}import keyring_of_mine\n")
    with pytest.raises(InputError, match=r"keyring_of_mine\.py holds a secret"):
        unbroken.train("gated.py", GIVEN, run_dir="run", local=True)
    assert not Path("run").exists()


def test_a_run_stores_nothing_of_a_git_remote():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    remote = ["remote", "add", "origin", f"https://{TOKEN}@127.0.0.1/repo"]
    for words in (["init"], remote, ["add", "gated.py"], ["commit", "-m", "Begin"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    unbroken.train("gated.py", run_dir="run", local=True, stop_at=1)
    assert '"commit"' in next(Path("run/code").glob("*.json")).read_text()
    assert not leaks("run")


def test_a_run_that_has_stored_a_credential_goes_on(monkeypatch):
    settings = {"label": f"https://{CANARY}@127.0.0.1/x"}
    Path("gated.py").write_text(f"{Path('gated.py').read_text()}# {ISSUED}\n")
    with monkeypatch.context() as earlier:
        earlier.setattr("unbroken.launch.plan.refuse_leaks", lambda *_: None)
        unbroken.train("gated.py", settings, run_dir="run", local=True, stop_at=1)
    unbroken.train("gated.py", settings, run_dir="run", local=True, stop_at=2)
    assert unbroken.resume("run", local=True).status == "finished"
    unbroken.sample("run", count=1)
    command("report", "run", "--out", "report.html").succeeds()
    assert CANARY not in Path("report.html").read_text()
