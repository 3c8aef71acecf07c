"""The real `ray job submit`, against a real head with its jobs server."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.settings.test_secrets import CANARY, GATED, KEY, OTHER, TOKEN, WORDS, leaks, noted
from tests.support.cluster import Cluster, clone
from tests.support.looking import status
from tests.support.processes import command, wait_for
from tests.support.runs import AWKWARD, bits, steps, train
from unbroken import cli
from unbroken.settings.text import dump_mapping
from unbroken.storage import open_folder

pytestmark = [pytest.mark.ray, pytest.mark.thorough, pytest.mark.xdist_group("cluster")]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, jobs=True) as started:
        absent = subprocess.run([started.python, "-c", "import unbroken"], env=started.variables)
        assert absent.returncode == 1
        yield started


@pytest.fixture
def checkout(tmp_path):
    shutil.copy(AWKWARD, clone(tmp_path / "clone") / "train_fns" / "mine.py")
    return tmp_path / "clone"


def test_a_job_is_stopped_and_resumed_and_equals_a_local_run(cluster, checkout, tmp_path):
    run, endless = tmp_path / "run", ["max_steps=1e6", "lr_schedule=constant"]
    quiet = ["val_every_updates=null", "log_loss_every_epochs=null", "sample_every_updates=500"]
    arguments = ["train", "train_fns/mine.py", *endless, *quiet, "--run-dir", run]
    with cluster.job(checkout, "first", *arguments, "--workers", 2) as job:
        wait_for(lambda: "loss" in job.output and "/1000000" in job.output, unless_dead=job)
        assert status(run)["ray_job"] == "first"
        cluster.run("job", "stop", "--address", cluster.url, "first")
        job.wait()
    stopped_at = steps(run)[-1]
    assert cluster.status("first") == "STOPPED"
    assert stopped_at > 0
    assert f"Stopped at step {stopped_at} (SIGTERM)" in cluster.get("/api/jobs/first/logs")["logs"]
    assert list(cluster.home.rglob("left-behind")) == []

    (checkout / "a new file moves the upload").touch()
    end = ["--stop-at", stopped_at + 5]
    log = cluster.job(checkout, "again", "resume", run, "--workers", 1, *end).succeeds()
    assert f"Resuming at step {stopped_at} " in log
    assert "Warning" not in log
    assert cluster.status("again") == "SUCCEEDED"
    command("train", AWKWARD, *endless, *quiet, "--local", "--run-dir", "local", *end).succeeds()
    assert bits(run) == bits("local")


def test_a_sweep_of_a_built_in_recipe_into_a_bucket(cluster, checkout, s3):
    settings = ["max_steps=5", "lr=[1e-3,2e-3]", "warmup_steps=0", "preview_count=10"]
    sweep = s3.uri("sweep")
    log = cluster.job(checkout, "sweep", "sweep", "quick", *settings, "--run-dir", sweep).succeeds()
    assert "Trials: 2 finished" in log
    alone = {"max_steps": 5, "lr": 2e-3, "warmup_steps": 0, "preview_count": 10}
    train("alone", "edm", ema_halflife_kimg=[0.5, 2, 8, 32], ema_rampup_ratio=None, **alone)
    assert bits(s3.uri("sweep/trials/0002")) == bits("alone")


def test_a_check_on_the_cluster_from_a_laptop(cluster, s3, monkeypatch):
    for name, value in cluster.client.items():
        monkeypatch.setenv(name, value)
    shutil.copy(AWKWARD, "mine.py")
    place = ["--workers", 2, "--address", cluster.url, "--run-dir", s3.uri("checks")]
    output = command("check", "mine.py", "--steps", 5, *place).succeeds()
    assert "Killed in step 3 and restarted, then resumed after step 3 on 1 worker: the" in output
    assert output.count("the same bits") == 4
    assert "Awkward keeps the promises" in output
    assert open_folder(s3.uri("checks")).list() == {}


@pytest.mark.parametrize("flags", [[], ["--run-dir", "runs/mine"]])
def test_a_job_whose_results_would_be_lost_fails(cluster, checkout, flags):
    name = f"lost-{len(flags)}"
    job = cluster.job(checkout, name, "train", "edm", *flags)
    assert job.wait() == 1
    assert "Ray's temporary folder" in job.output
    assert cluster.status(name) == "FAILED"


def test_from_a_laptop_a_recipe_and_its_neighbours_are_sent_along(
    cluster, tmp_path, monkeypatch, unbroken_bits
):
    for name, value in (cluster.client | {"RAY_ADDRESS": cluster.url}).items():
        monkeypatch.setenv(name, value)
    Path("code/parts").mkdir(parents=True)
    shutil.copy(AWKWARD, "code/parts/base.py")
    Path("code/mine.py").write_text("from parts import base\nclass Awkward(base.Awkward): ...")
    Path("mine.yaml").write_text("keep_last: 3")
    monkeypatch.chdir("code")
    arguments = ["train", "mine:Awkward", "--config", "../mine.yaml", "--workers", 1, "--run-dir"]

    refused = command(*arguments, "relative")
    assert refused.wait() == 2
    assert "absolute path" in refused.output
    assert "Finished at step 14" in command(*arguments, tmp_path / "run").succeeds()
    assert bits(tmp_path / "run") == unbroken_bits
    assert "keep_last: 3" in (tmp_path / "run/config.yaml").read_text()
    too_many = command("train", "edm", "--workers", 3, "--run-dir", tmp_path / "other")
    assert too_many.wait() == 2
    assert "It has 2 CPU of the 3 needed" in too_many.output


def test_secrets_reach_a_job_and_none_of_rays_records(cluster, tmp_path, monkeypatch):
    shutil.copy(GATED, "gated.py")
    for name, value in (cluster.client | {"RAY_ADDRESS": cluster.url}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GATE_TOKEN", TOKEN)
    settings = {"store": {"keys": [KEY]}, "notes": str(tmp_path / "notes"), "max_steps": 2}
    Path("mine.yaml").write_bytes(dump_mapping(settings))
    run = tmp_path / "run"
    output = command("train", "gated.py", "--config", "mine.yaml", "--run-dir", run).succeeds()
    assert noted() == [[TOKEN, KEY]]
    words = [f"gate_token={OTHER}", WORDS[1], "max_steps=3"]
    output += command("resume", run, *words).succeeds()
    assert noted() == [[OTHER, KEY]]
    assert CANARY not in output + json.dumps(cluster.get("/api/jobs/"))
    assert not leaks(run, cluster.home / "r")


def test_samples_and_scores_from_a_laptop(cluster, tmp_path, monkeypatch):
    for name, value in (cluster.client | {"RAY_ADDRESS": cluster.url}).items():
        monkeypatch.setenv(name, value)
    run, secrets = tmp_path / "run", WORDS[:2]
    command("train", shutil.copy(GATED, "g.py"), *secrets, "--local", "--run-dir", run).succeeds()
    Path("g.py").unlink()
    shutil.copytree(run, "twin")
    sample = ["sample", run, *secrets, "sample_batch_size=9", "--adm", "--out"]
    assert "Submitted" not in command(*sample, "here.npz").succeeds()
    refused = command(*sample, "lost.npz", "--workers", 2)
    assert (refused.wait(), "--out must be an absolute path" in refused.output) == (2, True)
    assert "Submitted" in command(*sample, tmp_path / "there.npz", "--workers", 2).succeeds()
    assert Path("here.npz").read_bytes() == Path("there.npz").read_bytes()

    here, there = (
        json.loads(CliRunner().invoke(cli.app, ["eval", *words, *secrets, "--json"]).stdout)
        for words in (["twin"], [str(run), "--address", cluster.url])
    )
    assert there["scores"] == here["scores"]
    assert CANARY not in json.dumps(cluster.get("/api/jobs/"))
    assert not leaks(run, cluster.home / "r")
