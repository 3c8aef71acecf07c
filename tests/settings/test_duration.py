"""`duration` in place of `max_steps`, and the count of tokens."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import unbroken
from tests.support.plain import Plain
from tests.support.processes import command
from tests.support.runs import bits, log, part, steps, train
from unbroken.errors import InputError
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.reports.status import print_status


class Counting(Plain):
    """Its 20 examples have 1 to 3 targets each, and 39 in all."""

    defaults = Plain.defaults | {"log_every_updates": 1}

    def datasets(self):
        mask = torch.arange(3) <= torch.arange(20)[:, None] % 3
        return TensorDataset(torch.randn(20, 3), mask), None

    def count_targets(self, batch):
        return batch[1].sum()

    def loss(self, model, batch):
        return model(batch[0])[batch[1]].square().mean()


class Mixed(Plain):
    def datasets(self):
        sets = {name: TensorDataset(torch.randn(10, 3)) for name in "ab"}
        return unbroken.Mixture(sets, {"a": 1, "b": 1}), None


def steps_of(recipe=Plain, **settings):
    return plan_train(find_recipe(recipe), settings, None, None).config.settings.max_steps


def resume(run="run", settings=None, **flags):
    return unbroken.resume(run, settings, local=True, **flags)


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        (Plain, {"duration": "3epochs"}, 9),  # an epoch has batches of 8, 8 and 4
        (Plain, {"duration": "1 epoch", "drop_last": True}, 2),
        (Plain, {"duration": "1.5epochs"}, 5),
        (Plain, {"duration": "0.04kimg"}, 6),
        (Plain, {"duration": "0.041kimg"}, 7),
        (Plain, {"duration": "2e9kimg"}, 3 * 10**11),
        (Plain, {"duration": "2epochs", "changes": {1: {"batch_size": 4}}}, 1 + 3 + 5),
        (Mixed, {"duration": "0.048kimg"}, 6),  # it has no short batch
        (Counting, {"duration": "78tokens"}, 6),
        (Counting, {"duration": "79tokens"}, 7),
    ],
)
def test_a_run_has_the_fewest_steps_that_reach_it(recipe, settings, expected):
    assert steps_of(recipe, **settings) == expected


def test_it_gives_the_bits_of_its_steps_and_a_resume_makes_it_longer(capsys):
    shape = {"lr_schedule": "wsd", "lr_decay_fraction": 0.5}
    train("steps", Plain, max_steps=12, **shape)
    train("run", Plain, duration="2epochs", stop_at=2, **shape)
    assert train("run", Plain, duration="2epochs", **shape).step == 6
    with pytest.raises(InputError, match="can only be raised"):
        resume(settings={"duration": "1epochs"})
    assert resume(settings={"duration": "4epochs"}).step == 12
    assert bits("run") == bits("steps")
    print_status("run", as_json=False)
    assert "12 of 12 (4epochs)" in capsys.readouterr().out
    assert resume(settings={"max_steps": 14}).step == 14
    assert resume().step == 14


def test_it_holds_through_a_change_of_the_batch_size():
    train("run", Plain, duration="4epochs", stop_at=3, log_every_updates=1)
    assert resume(settings={"batch_size": 20}, change=True).step == 6
    assert log("run", "train")[-1]["kimg"] == 0.08
    assert train("run", Plain, duration="4epochs", log_every_updates=1).step == 6
    assert resume(from_step=0).step == 12

    train("cosine", Plain, duration="4epochs", stop_at=3, lr_schedule="cosine")
    with pytest.raises(InputError, match="add duration=null"):
        resume("cosine", {"batch_size": 20}, change=True)


def test_the_length_that_is_given_last_holds():
    class InEpochs(Plain):
        defaults = Plain.defaults | {"duration": "1epochs"}

    class InSteps(Plain):
        defaults = {"duration": "1epochs"} | Plain.defaults

    assert (steps_of(InEpochs), steps_of(InEpochs, max_steps=5), steps_of(InSteps)) == (3, 5, 6)
    Path("steps.yaml").write_text("max_steps: 50")
    given, flags = {"duration": "1epochs"}, {"local": True, "run_dir": "run"}
    assert unbroken.train(Plain, given, config="steps.yaml", **flags).step == 3
    flags = {"local": True, "config": "run/config.yaml", "dry_run": True}
    for given, expected in (({"batch_size": 4}, 5), ({"max_steps": 2}, 2)):
        assert unbroken.train(Plain, given, **flags).dry_run["settings"]["max_steps"] == expected

    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("max_steps: 3", "max_steps: 9"))
    with pytest.raises(InputError, match="duration decides max_steps"):
        resume()


def test_an_edit_of_the_steps_in_a_copy_of_the_settings_is_not_lost():
    def length(**given):
        found = unbroken.train(Plain, given, config="copy.yaml", local=True, dry_run=True)
        return found.dry_run["settings"]["max_steps"]

    train("run", Plain, duration="1epochs")
    text = Path("run/config.yaml").read_text()
    Path("copy.yaml").write_text(text.replace("max_steps: 3", "max_steps: 9"))
    for given in ({}, {"batch_size": 4}):
        with pytest.raises(InputError, match="add max_steps=9 or duration=1epochs"):
            length(**given)
    assert (length(max_steps=9), length(duration="1epochs")) == (9, 3)


def test_an_option_of_that_name_stays_the_recipes():
    class Clips(Plain):
        class Options(unbroken.Options):
            duration: float = 1.0

    assert steps_of(Clips, duration=2.5, max_steps=4) == 4
    assert steps_of(Clips, **{"duration": 2.5, "unbroken.duration": "1epochs"}) == 3


class Circular(Plain):
    def datasets(self):
        return TensorDataset(torch.randn(16 * self.settings.max_steps, 3)), None


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (Plain, {"duration": 100}, "give max_steps"),
        (Plain, {"duration": "2Btokens"}, "a number with a unit"),
        (Plain, {"duration": "0epochs"}, "above 0"),
        (Plain, {"duration": "1epochs", "max_steps": 3}, "not both"),
        (Plain, {"duration": "9tokens"}, "count_targets"),
        (Circular, {"duration": "1epochs"}, "depends on max_steps"),
    ],
)
def test_what_is_unclear_is_refused(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        train("run", recipe, **settings)
    assert not Path("run").exists()


def test_a_fork_counts_from_its_sources_start(capsys):
    train("source", Counting, duration="1epochs")
    flags = {"local": True, "init_from": "source", "keep_progress": True}
    unbroken.train(Counting, {"duration": "2epochs"}, run_dir="fork", **flags)
    assert "bit for bit" in capsys.readouterr().out
    assert (steps("fork")[-1], log("fork", "train")[-1]["tokens"]) == (6, 78)
    with pytest.raises(InputError, match="is unclear here"):
        unbroken.train(Counting, {"duration": "2epochs", "batch_size": 4}, run_dir="other", **flags)


def test_counted_targets_are_shown_as_tokens(capsys):
    train("run", Counting, shuffle=False, skip_steps=[5], stop_at=2)
    resume()
    assert [row["tokens"] for row in log("run", "train")] == [15, 31, 39, 54, 54, 62]
    assert re.search(r"step 3/6 .* 39 tokens", capsys.readouterr().out)
    print_status("run", as_json=True)
    assert json.loads(capsys.readouterr().out)["timing"]["tokens_per_s"] > 0
    assert not any("per_s" in key for row in log("run") for key in row)

    train("uncounted", Plain, log_every_updates=1)
    assert "tokens" not in log("uncounted", "train")[0].keys() | part("uncounted", "progress")


@pytest.mark.usefixtures("without_ray")
def test_a_sweep_gives_each_trial_its_own_steps_and_can_grow_longer():
    space = {"recipe": Plain, "settings": {"max_steps": 50}, "space": {"batch_size": [4, 10]}}
    for duration, expected in (("1epochs", [5, 2]), ("2epochs", [10, 4])):
        unbroken.sweep(space, {"duration": duration}, run_dir="sweep")
        assert [steps(f"sweep/trials/000{number}")[-1] for number in (1, 2)] == expected
    with pytest.raises(InputError, match="holds another sweep"):
        unbroken.sweep(space, {"duration": "1epochs"}, run_dir="sweep")
    with pytest.raises(InputError, match="equally many steps"):
        unbroken.sweep(space | {"search": "pbt"}, {"duration": "9epochs"}, dry_run=True)


def test_the_durations_of_a_sweep_share_their_beginning(without_ray):
    unbroken.sweep({"recipe": Plain, "space": {"duration": ["2epochs", "3epochs"]}}, run_dir="s")
    assert len(without_ray) == 9 + 1


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_on_a_cluster_only_workers_read_the_data():
    Path("remote.py").write_text(
        "import ray\n"
        "from tests.support.plain import Plain\n"
        "class Remote(Plain):\n"
        "    def datasets(self):\n"
        "        assert ray.is_initialized() and ray.get_runtime_context().get_actor_id()\n"
        "        return super().datasets()\n"
    )
    command("train", "remote.py:Remote", "duration=2epochs", "--run-dir", "run").succeeds()
    assert steps("run")[-1] == 6
