"""Shared beginnings, replicates, PBT and growth, with real trainings in this process."""

import re
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from torch import nn

import unbroken
from tests.steering.test_changes import Line
from tests.steering.test_skips_and_lengths import Annealing
from tests.support.looking import report
from tests.support.runs import AWKWARD, bits, flip_a_bit, log, path_of, steps, train, values
from unbroken.debugging.verify import verify
from unbroken.monitoring.events import ignore
from unbroken.storage import open_folder

WSD = {"lr_schedule": "wsd", "lr_decay_fraction": 0.25}


@pytest.fixture(autouse=True)
def taken(without_ray, monkeypatch, request):
    if "pictures" not in request.node.name:
        monkeypatch.setattr("unbroken.sweeps.plots.plot_results", lambda *_: b"")
    return without_ray


def sweep(axes, settings=None, recipe=Line, run_dir="sweep", dry_run=False, **keys):
    space = {"recipe": recipe, "space": axes, "settings": settings, **keys}
    return unbroken.sweep(space, run_dir=run_dir, dry_run=dry_run)


def assert_each_is_its_own_run(result, recipe=Line, **flags):
    for row in {row["trial"]: row for row in result.rows}.values():
        config, alone = open_folder(row["run_dir"]).uri("config.yaml"), f"alone/{row['trial']}"
        unbroken.train(
            recipe, config=config, run_dir=alone, local=True, stop_at=row["step"], **flags
        )
        assert bits(row["run_dir"]) == bits(alone)
    shutil.rmtree("alone")
    assert verify(result.run_dir, ignore)


def test_five_lengths_cost_600_steps(taken, capsys):
    axes, settings = {"max_steps": [100, 200, 300, 400, 500]}, {"lr_schedule": "wsd"}
    sweep(axes, settings, dry_run=True)
    printed = capsys.readouterr().out
    assert "600 steps, not 1,500 (60% fewer)" in printed
    assert re.search(r"^5 +500 +0 to 500\n└ 4 +400 +360 to 400\n└ 3 ", printed, re.MULTILINE)
    sweep(axes, settings)
    assert len(taken) == 600


@pytest.mark.parametrize(
    "location", ["disk", pytest.param("s3", marks=pytest.mark.thorough)], indirect=True
)
def test_each_branch_has_the_bits_and_the_log_of_its_own_run(taken, location):
    changes = [None, {4: {"lr": 0.01, "batch_size": 28}}]
    settings = WSD | {
        "drop_last": True,
        "save_frozen": "once",
        "ema_sigma_rel": 0.1,
        "ema_snapshots": 3,
    }
    result = sweep({"max_steps": [12, 8], "changes": changes}, settings, AWKWARD, location)
    assert len(taken) == 4 + 2 * (8 + 2)
    assert_each_is_its_own_run(result, AWKWARD)


@pytest.mark.parametrize(
    ("axes", "settings", "cost"),
    [
        ({"max_steps": [4, 8]}, {}, 8 + 1),  # only the short one validates at step 4
        ({"lr_decay_fraction": [0.25, 0.5], "lr_final_ratio": [0, 1]}, {"lr_schedule": "wsd"}, 18),
        ({"lr_schedule": ["constant", "wsd", "cosine"]}, {"warmup_steps": 2}, 8 + 1 + 6),
        ({"lr_schedule": ["constant", "linear"]}, {"lr_rampup_kimg": 0.012}, 8 + 5),
        ({"skip_steps": [None, [6]]}, {}, 8 + 3),
        ({"changes": [{3: {"lr": 1}}, {3: {"lr": 1}, 5: {"lr": 2}}, {2: {"lr": 0.1}}]}, {}, 16),
        ({"lr": [1, 2]}, {}, 16),
    ],
)
def test_what_trials_can_share(axes, settings, cost, taken, capsys):
    result = sweep(axes, settings)
    apart = sum(row["step"] for row in result.rows)
    assert len(taken) == cost
    assert (f"{cost} steps, not {apart}" in capsys.readouterr().out) == (cost < apart)
    assert_each_is_its_own_run(result)


def test_a_recipe_that_reads_max_steps_shares_nothing_across_lengths(taken):
    result = sweep({"max_steps": [8, 12]}, WSD, Annealing)
    assert len(taken) == 20
    assert_each_is_its_own_run(result, Annealing)


class Secretive(Line):
    def lr_factor(self):
        return 1 - self.step / getattr(self.settings, "_".join(["max", "steps"]))


def test_nor_does_one_whose_code_does_not_show_the_read():
    assert_each_is_its_own_run(sweep({"max_steps": [8, 12]}, WSD, Secretive), Secretive)
    sweep({"lr": [0.1]}, WSD | {"max_steps": 8}, Secretive, "grown")
    with pytest.raises(unbroken.InputError, match="must not read max_steps"):
        sweep({"lr": [0.1]}, WSD | {"max_steps": 12}, Secretive, "grown")


def test_asha_judges_branches(taken):
    result = sweep({"max_steps": [16, 12], "lr": [0.1, 0.001]}, WSD, asha={"grace_steps": 2})
    assert [(row["trial"], row["step"]) for row in result.rows] == [
        (1, 16),
        (3, 12),
        (2, 2),
        (4, 2),
    ]
    assert len(taken) == 16 + 3 + 2
    assert_each_is_its_own_run(result)


def test_a_trial_trains_by_itself_if_its_trunk_is_damaged(taken, capsys):
    sweep({"max_steps": [8]}, WSD)
    flip_a_bit("sweep/trials/0001", f"{path_of(6)}/opt.th")
    sweep({"max_steps": [8, 12]}, WSD)
    assert "cannot take over step 6 from trial 1" in capsys.readouterr().err
    train("alone", Line, max_steps=12, **WSD)
    assert bits("sweep/trials/0002") == bits("alone")


def test_a_sweep_grows_and_trains_nothing_twice(taken):
    sweep({"lr": [0.1]}, WSD | {"max_steps": 8})
    sweep({"lr": [0.01, 0.1]}, WSD | {"max_steps": 8})
    assert len(taken) == 16
    sweep({"lr": [0.01, 0.1]}, WSD | {"max_steps": 12})
    assert len(taken) == 16 + 2 * 6
    sweep({"max_steps": [12, 16], "lr": [0.01, 0.1]}, WSD)
    assert len(taken) == 28 + 2 * 7
    result = sweep({"max_steps": [12, 16], "lr": [0.01, 0.1]}, WSD, replicates=2)
    assert len(taken) == 42 + 2 * (16 + 3)
    assert_each_is_its_own_run(result)
    first = next(row for row in result.rows if row["trial"] == 1)
    assert (first["lr"], first["max_steps"], first["seed"]) == (0.1, 12, 0)

    fresh = sweep({"max_steps": [12, 16], "lr": [0.01, 0.1]}, WSD, run_dir="fresh", replicates=2)
    assert fresh.best == result.best


def test_stored_random_draws_count_among_the_samples(taken):
    axes = {"lr": {"uniform": [0, 1]}, "eps": [1e-8]}
    before = sweep(axes, samples=2).rows
    after = sweep(axes | {"eps": [1e-9, 1e-8]}, samples=2).rows
    assert len(taken) == 4 * 8
    assert all(row in after for row in before)


def test_a_longer_sweep_keeps_its_rungs():
    sweep({"lr": [0.1, 0.001]}, {"max_steps": 9}, asha=True)
    rows = sweep({"lr": [0.1, 0.001]}, {"max_steps": 18}, asha=True).rows
    assert [(row["status"], row["step"]) for row in rows] == [("finished", 18), ("pruned", 1)]
    assert [row["step"] for row in log(rows[0]["run_dir"], "validation")] == [1, 3, 9, 18]


@pytest.mark.parametrize(
    ("axes", "settings", "message"),
    [
        ({"lr": [0.2, 0.3]}, {}, "space.lr"),
        ({"lr": [0.1, 0.2]}, {"max_steps": 16}, "only be made longer under"),
        ({"lr": [0.1, 0.2], "ema_rate": [0.5, 0.6]}, {}, "An EMA cannot be added"),
        ({"lr": [0.1, 0.2], "eps": [1, 2]}, {}, "settings.eps"),
    ],
)
def test_what_is_no_growth_is_refused(axes, settings, message):
    sweep({"lr": [0.1, 0.2], "ema_rate": [0.5]}, {"lr_schedule": "cosine"})
    with pytest.raises(unbroken.InputError, match=message):
        sweep({"ema_rate": [0.5]} | axes, {"lr_schedule": "cosine"} | settings)


class Lucky(Line):
    class Options(unbroken.Options):
        kind: str = "steady"

    def metrics(self, model):
        scores = {"steady": [2, 2.1, 1.9], "lucky": [9, 0, 9], "twin": [2.1, 1.9, 2.1]}
        scores["fragile"] = [0.5, 0.5, float("nan")]
        return {"score": scores[self.options.kind][self.settings.seed]}


@pytest.mark.parametrize("keys", [{"replicates": 3}, {}])
def test_settings_rank_by_their_mean_in_tables_and_pictures(keys, capsys):
    axes = {"kind": ["lucky", "fragile", "twin", "steady"]} | ({} if keys else {"seed": [0, 1, 2]})
    result = sweep(axes, recipe=Lucky, metric="val_score", mode="min", **keys)
    table = pyarrow.parquet.read_table("sweep/replicates.parquet").to_pylist()
    assert [(row["kind"], row["count"]) for row in table] == [
        *(("steady", 3), ("twin", 3), ("lucky", 3), ("fragile", 2))
    ]
    assert (table[0]["mean"], table[0]["std"]) == pytest.approx((2, 0.1))
    assert result.best["kind"] == result.rows[0]["kind"] == "steady"
    printed = capsys.readouterr().out
    assert re.search(r"^0.5 +0 +2 of 3 +fragile", printed, re.MULTILINE)
    assert "cannot be told apart from 2 others" in printed
    assert "edge" not in printed
    page = report("sweep")
    assert all(text in page.text for text in ("cannot be told apart", "± 0.1 over 3 seeds"))
    assert "kind=lucky, val_score=6" in page.text
    assert sum("Curve of trial" in svg.get("aria-label", "") for svg in page.find("svg")) == 12


def test_a_clear_winner_gets_no_word_of_doubt(capsys):
    sweep(
        {"kind": ["steady", "fragile"]}, recipe=Lucky, replicates=2, metric="val_score", mode="min"
    )
    assert "told apart" not in capsys.readouterr().out


@pytest.mark.thorough
def test_one_plain_train_reproduces_the_winner_of_pbt_with_pictures(taken):
    axes = {"lr": {"loguniform": [1e-3, 1e-1]}, "batch_size": [14, 21], "ema_rate": [0.2, 0.5]}
    keys = {
        "search_seed": 1,
        "search": "pbt",
        "samples": 4,
        "pbt": {"interval_steps": 3, "fraction": 0.5},
    }
    result = sweep(axes, {"lr_schedule": "constant", "drop_last": True}, AWKWARD, **keys)
    assert len(taken) == 4 * 14
    assert len(result.rows) == 2 * (4 + 4 * 2)
    assert result.best["changes"]
    alone = unbroken.train(AWKWARD, config="sweep/best.yaml", run_dir="best", local=True)
    winner = result.rows[0]
    assert alone.metrics["val_loss_ema"] == winner["val_loss_ema"]
    trained = [
        {k: v for k, v in values(run).items() if "ema" not in k}
        for run in ("best", winner["run_dir"])
    ]
    assert trained[0] == trained[1]
    assert_each_is_its_own_run(result, AWKWARD)
    assert "Parallel coordinates" in report("sweep").text

    Path(f"sweep/ledger/{winner['trial']:04d}.json").unlink()
    assert sweep(axes, {"lr_schedule": "constant", "drop_last": True}, AWKWARD, **keys) == result


def test_an_heir_trains_no_step_again_however_far_ahead_its_parent_is(taken):
    keys = {"search": "pbt", "samples": 6, "pbt": {"interval_steps": 2}}
    sweep({"lr": {"loguniform": [1e-3, 1e-1]}}, {"max_steps": 10, "keep_last": 1}, **keys)
    assert len(taken) == 6 * 10


def test_a_trial_that_branched_in_its_decay_can_be_made_longer(taken):
    axes, settings = {"skip_steps": [None, [10]]}, WSD | {"lr_decay_fraction": 0.5}
    sweep(axes, settings | {"max_steps": 12})
    result = sweep(axes, settings | {"max_steps": 20})
    assert [(row["status"], row["step"]) for row in result.rows] == [("finished", 20)] * 2


@pytest.mark.parametrize("first", [({"batch_size": [4, 8]}, {}), ({}, {"batch_size": 4})])
def test_a_new_batch_size_validates_on_the_stored_trials_noise(taken, first):
    before = sweep({"lr": [0.1], **first[0]}, {"max_steps": 4, **first[1]}).rows
    after = sweep({"lr": [0.1], "batch_size": [2, 4, 8]}, {"max_steps": 4})
    assert (len(taken), after.best["val_batch_size"]) == (3 * 4, 4)
    assert {row["val_loss"] for row in before} < {row["val_loss"] for row in after.rows}


def test_paired_axes():
    axes = {"lr": [0.1, 0.2, 0.2], "eps": [1, 2], "batch_size": [2, 4, 8]}
    rows = sweep(axes, paired=["lr", "batch_size"], dry_run=True).rows
    assert len(rows) == 6
    assert {(row["lr"], row["batch_size"]) for row in rows} == {(0.1, 2), (0.2, 4), (0.2, 8)}


@pytest.mark.parametrize("keep_progress", [False, True])
def test_every_trial_starts_from_the_checkpoint_that_was_first_chosen(keep_progress, taken):
    train("base", Line, stop_at=4, keep_last=None)
    start = {"init_from": "base", "keep_progress": keep_progress}
    sweep({"max_steps": [8]}, WSD, **start)
    train("base", Line, keep_last=None)
    result = sweep({"max_steps": [8, 12]}, WSD, **start)
    assert len(taken) == 8 + 6 - 4 * keep_progress
    assert all(steps(row["run_dir"])[0] == 4 * keep_progress for row in result.rows)
    assert_each_is_its_own_run(result, init_step=4, **start)


def test_init_from_that_does_not_fit_is_refused_before_any_trial():
    torch.save(nn.Linear(3, 3).state_dict(), "other.pt")
    with pytest.raises(unbroken.InputError, match="No weight of"):
        sweep({"lr": [1]}, init_from="other.pt")
    assert not Path("sweep").exists()


def test_a_python_space_has_every_key_as_a_variable():
    def rows(*lines):
        Path("space.py").write_text("\n".join([f"recipe = {AWKWARD!r}", *lines]))
        return unbroken.sweep("space.py", dry_run=True).rows

    assert len(rows("replicates = 2", "space = {'lr': [1, 1 / replicates]}")) == 4
    assert len(rows("count = 2", "space = {'seed': range(count)}")) == 2
    with pytest.raises(unbroken.InputError, match="Did you mean 'replicates'"):
        rows("replicate = 2", "space = {'lr': [1, 2]}")
