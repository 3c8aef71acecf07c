"""Where the time goes. The clock is simulated, so nothing here depends on the machine's speed."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import unbroken
from tests.support.runs import AWKWARD, all_files, log, train
from unbroken.debugging.replay.command import replay
from unbroken.reports.page import render_report
from unbroken.reports.status import print_status
from unbroken.run.attempts import Attempt


@pytest.fixture
def slow_recipe(monkeypatch):
    """A step waits 3 s for its data and computes for 1 s, and a validation takes 10 s."""
    now = [0.0]
    for module in ("monitoring.activity", "worker.meter", "launch.display"):
        monkeypatch.setattr(f"unbroken.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))

    class Slow(unbroken.Recipe):
        defaults = {"batch_size": 8, "max_steps": 21, "audit_every_updates": None}

        def datasets(self):
            return torch.zeros(80, 1), None

        def collate(self, examples):
            now[0] += 3 * torch.is_grad_enabled() * (self.step < 21)
            return torch.stack(examples)

        def build_model(self):
            return nn.Linear(1, 1)

        def loss(self, model, batch):
            now[0] += model.training * (100 if self.step == 0 else 1)  # as if it compiled
            return model(batch).mean()

        def metrics(self, model):
            now[0] += 10
            return {}

    return Slow


def test_the_shares_are_shown_everywhere_but_in_the_log(slow_recipe, capsys):
    train("run", slow_recipe)
    out = capsys.readouterr().out
    assert re.search(r"step \d+/21 .* [\d.]+ examples/s  data \d+%, compute \d+%  [\d.]+ GB", out)
    assert out.count("Resume with loader_workers=4") == 1

    print_status("run", as_json=True)
    timing = json.loads(capsys.readouterr().out)["timing"]
    assert timing.pop("peak_memory") > 10**8
    shares = {"data": 0.6, "compute": 0.2, "exchange": 0, "validation": 0.2, "saves": 0}
    expected = {f"{part}_share": share for part, share in shares.items()}
    assert timing == expected | {"examples_per_s": 1.6, "peak_gpu_memory": 0}
    print_status("run", as_json=False)
    assert "data 60%, compute 20%, validation 20%" in capsys.readouterr().out
    assert "1.6 examples/s" in render_report(["run"])
    assert not any("share" in key for row in log("run") for key in row)


def test_the_time_left_does_not_count_what_happens_only_at_the_start(slow_recipe, capsys):
    train("run", slow_recipe)
    estimates = re.findall(r"step (\d+)/21 .* (\S+) steps/s  (\S+) left", capsys.readouterr().out)
    assert estimates[:2] == [("5", "0.25", "0:01:04"), ("8", "0.25", "0:00:52")]


def test_a_restart_costs_the_wait_and_the_steps_done_again(monkeypatch):
    monkeypatch.setattr("unbroken.run.attempts.time", SimpleNamespace(time=lambda: 1000.0))
    before = Attempt(elapsed_s=70, noted_at=980)
    assert before.cost_of_restart(launched_at=900, elapsed_s=40) == 20 + 30
    assert before.cost_of_restart(launched_at=900, elapsed_s=75) == 20 - 5  # saved after that note
    assert before.cost_of_restart(launched_at=996, elapsed_s=40) == 4 + 30  # a new command


def test_only_a_restart_loses_time(capsys):
    lost = []
    for stop in (5, None):
        train("run", stop_at=stop)
        capsys.readouterr()
        print_status("run", as_json=True)
        lost.append(json.loads(capsys.readouterr().out)["lost_s"])
    assert lost[0] == 0 < lost[1]


def test_replay_profiles_one_step():
    train("run")
    before, events = all_files("run"), []
    replay("run", 8, {}, events.append, trace="trace.json")
    names = [each["name"] for each in json.loads(Path("trace.json").read_text())["traceEvents"]]
    assert sum(bool(re.search(rf"{Path(AWKWARD).name}\(\d+\): loss", name)) for name in names) == 7
    assert "match bit for bit" in events[-1].text
    assert all_files("run") == before
