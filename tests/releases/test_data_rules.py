"""What a release began keeps its hold-out, and so does all that is made from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import unbroken
from tests.releases import stored
from tests.support.runs import log, train, values
from unbroken.datasets.rules import Rules, _OwnLoop, own_loop
from unbroken.debugging.replay.command import replay
from unbroken.monitoring.events import ignore
from unbroken.run.run import RunReader

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("releases")]

RECIPE = f"{Path(__file__).with_name('on_images.py')}:Classifier"
DATA = {"images": "pictures", "arrays": "set.npz", "parquet-folder": "tables"}
STREAMED = {"parquet-pattern": "tables/*.parquet", "tars": "tars/train-*.tar"}
STORED = {stored.FIRST: DATA, stored.SECOND: DATA | STREAMED}
SPACE = {"recipe": RECIPE, "settings": {"data": STREAMED["tars"]}, "space": {"lr": [0.1, 0.01]}}
STAGES = {
    "vae": stored.SHORT | {"data": STREAMED["tars"], "max_steps": 1},
    "seq": stored.SEQ | {"vae": "vae", "max_steps": 2},
}

BEGIN = """
import json, runpy, sys, torch, unbroken
with unbroken.Checkpointer("own-loop", {"model": torch.nn.Linear(1, 1)}) as checkpoints:
    checkpoints.save(1)
begin, recipe, data, stages, space = json.loads(sys.argv[1])
for name, location in data.items():
    for run, stop_at in ((f"{name}/whole", None), (f"{name}/begun", 2)):
        unbroken.train(recipe, {"data": location}, run_dir=run, local=True, stop_at=stop_at)
for name, settings in stages.items():
    unbroken.train(name, settings, run_dir=name, local=True, stop_at=1)
for run, legs in (("sweep/whole", None), ("sweep/begun", 1)) if space else ():
    runpy.run_path(begin)["sweep_without_ray"](space, run, legs)
"""


@pytest.fixture(scope="module")
def folders():
    return {}


@pytest.fixture(autouse=True)
def _among_its_runs_on_data(release, folders, tmp_path_factory, monkeypatch):
    if release.commit not in folders:
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("on-data"))
        stored.write_data()
        rest = (STAGES, SPACE) if release.commit == stored.SECOND else ({}, None)
        plans = [str(Path(__file__).with_name("begin.py")), RECIPE, STORED[release.commit], *rest]
        release.python("-c", BEGIN, json.dumps(plans)).succeeds()
        folders[release.commit] = folder
    monkeypatch.chdir(folders[release.commit])


second_release_only = pytest.mark.parametrize("release", [stored.SECOND], indirect=True)


def fingerprints(run):
    return RunReader(run).last_attempt().provenance.fingerprints


def outcome(run):
    return fingerprints(run), values(run)["model.th 1.weight"], log(run)[-1]["val_loss"]


@pytest.mark.parametrize(
    ("release", "name"),
    [(commit, name) for commit, names in STORED.items() for name in names],
    indirect=["release"],
)
def test_a_stored_run_keeps_its_data_in_every_command(name, release, tmp_path, monkeypatch):
    data, whole = STORED[release.commit][name], f"{name}/whole"
    if name == "parquet-folder":  # only a large one holds out other examples today
        monkeypatch.setattr("unbroken.datasets.rules.NEWEST", Rules(large_shards_bytes=0))
    resumed, repeated = (shutil.copytree(f"{name}/begun", tmp_path / n) for n in ("one", "two"))
    unbroken.resume(resumed, local=True)
    train(repeated, RECIPE, data=data)
    fork = {"init_from": f"{name}/begun", "keep_progress": True, "local": True}
    for _ in range(2):
        unbroken.train(RECIPE, {"data": data}, run_dir=tmp_path / "fork", **fork)
    assert outcome(resumed) == outcome(repeated) == outcome(tmp_path / "fork") == outcome(whole)
    replay(whole, 4, {}, ignore)
    scores = unbroken.evaluate(whole, weights="raw")["scores"]
    assert scores["raw"]["val_loss"] == log(whole)[-1]["val_loss"]

    train(tmp_path / "new", RECIPE, data=data)
    assert (outcome(tmp_path / "new") == outcome(whole)) == (name in ("images", "arrays"))


@second_release_only
def test_a_fork_can_be_given_the_newer_rules(tmp_path):
    settings = {"data": STREAMED["tars"], "data_rules": 2}
    fork = {"init_from": "tars/begun", "keep_progress": True, "local": True}
    unbroken.train(RECIPE, settings, run_dir=tmp_path / "fork", **fork)
    new = unbroken.load_images(STREAMED["tars"])[0].fingerprint
    assert (
        fingerprints(tmp_path / "fork")["training"] == new != fingerprints("tars/begun")["training"]
    )


@second_release_only
def test_a_loop_of_ones_own_can_ask_for_the_older_rules():
    sets = unbroken.load_images(STREAMED["tars"], data_rules=1)
    assert [own.fingerprint for own in sets] == [*fingerprints("tars/whole").values()]


@second_release_only
@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize("has_record", [True, False])
def test_the_new_trials_of_a_stored_sweep_keep_its_data(has_record, tmp_path):
    sweep = shutil.copytree("sweep/begun", tmp_path / "sweep")
    assert not (sweep / "trials/0002/run.json").exists()
    if not has_record:
        (sweep / "sweep.json").unlink()
    unbroken.sweep(SPACE, run_dir=sweep)
    for trial in ("trials/0001", "trials/0002"):
        assert outcome(sweep / trial) == outcome(f"sweep/whole/{trial}")


@second_release_only
@pytest.mark.usefixtures("without_ray")
def test_a_sweep_that_forks_a_stored_run_keeps_its_data(tmp_path):
    space = SPACE | {"init_from": "tars/begun", "keep_progress": True}
    for lrs in ([0.1], [0.1, 0.01]):
        unbroken.sweep(space | {"space": {"lr": lrs}}, run_dir=tmp_path / "sweep")
    for trial in ("0001", "0002"):
        assert fingerprints(tmp_path / "sweep/trials" / trial) == fingerprints("tars/begun")


@second_release_only
def test_seq_holds_out_what_its_stored_vae_did(tmp_path):
    unbroken.resume(old := shutil.copytree("seq", tmp_path / "old"), local=True)
    train(tmp_path / "new", "seq", **STAGES["seq"])
    assert fingerprints(old) == fingerprints(tmp_path / "new") == fingerprints("seq")


@pytest.mark.parametrize("order", [1, -1], ids=["data first", "checkpoint first"])
def test_an_own_loop_is_refused_another_hold_out(order, tmp_path, monkeypatch):
    def resume(folder, **keywords):
        for name, value in vars(_OwnLoop()).items():  # as in a new process
            monkeypatch.setattr(own_loop, name, value)

        def restore():
            with unbroken.Checkpointer(folder, {"model": torch.nn.Linear(1, 1)}) as checkpoints:
                checkpoints.save(checkpoints.step + 1)

        for action in [lambda: unbroken.load_images(STREAMED["tars"], **keywords), restore][
            ::order
        ]:
            action()

    with pytest.raises(unbroken.InputError, match=r"load_images\(..., data_rules=1\)"):
        resume(shutil.copytree("own-loop", tmp_path / "refused"))
    resume(shutil.copytree("own-loop", tmp_path / "old"), data_rules=1)
    for _ in range(2):
        resume(tmp_path / "new")
