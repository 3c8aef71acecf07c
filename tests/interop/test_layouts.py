"""Finding and reading each layout."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.interop.reference import EXPECTED, FOREIGN, RECORDS, load, sums
from tests.support.runs import flip_a_bit
from unbroken import InputError
from unbroken.errors import DamageError
from unbroken.interop.names import strip_wrappers
from unbroken.interop.opening import describe_source, open_source
from unbroken.interop.unnamed import (
    named_moments,
    named_weights,
    pairings,
)


def opened(location, step=None, events=None):
    return open_source(location, ([] if events is None else events).append, step)


@pytest.mark.parametrize("path", RECORDS)
def test_each_reference_checkpoint_gives_its_values(path):
    record, events = RECORDS[path], []
    source = opened(FOREIGN / path, events=events)

    assert (source.step, events) == (record["step"], [])
    assert source.layout == path.split("/")[0].removesuffix("-compiled").removesuffix("-bare")
    assert sums(source.weights["raw"]) == record["model"]
    if record["ema"]:
        assert sums(named_weights(source, "ema", None)) == record["model"] | record["ema"]
    else:
        assert source.weight_names == ["raw"]
    if record["adam"]:
        moments = named_moments(source, source.optimizer, [])
        for key, expected in record["adam"].items():
            assert sums({name: own[key] for name, own in moments.items()}) == expected
    else:
        assert source.optimizer is None


@pytest.mark.parametrize(
    ("given", "step", "file"),
    [
        *((layout, None, entry["file"]) for layout, entry in EXPECTED.items() if "file" in entry),
        ("five-file/latest", None, "latest-model.th"),
        ("staged/vae", None, "best_snapshot.pth"),
        ("staged/vae", "last", "last_snapshot.pth"),
        ("staged/seq", "4", "best_snapshot.pth"),
        ("restart-v1", "4", "checkpoint_step00000004.pt"),
        ("restart-v1/checkpoints", "10", "restart_latest.pt"),
    ],
)
def test_a_folder_or_a_prefix_leads_to_the_file(given, step, file):
    assert opened(FOREIGN / given, step).location.endswith(f"/{file}")


@pytest.mark.parametrize(
    ("given", "step", "message"),
    [
        ("staged", None, "several checkpoints. Give one of them: seq/ and vae/"),
        ("restart-v1", "5", "no checkpoint of step 5. It has 0, 4, 8 and 10"),
        ("five-file", "5", "step 12.* is not a checkpoint of step 5"),
        ("five-file/earliest", None, "does not exist"),
        ("five-file", "newest", "Expected last, best or a step"),
    ],
)
def test_a_source_that_cannot_be_found_is_explained(given, step, message):
    with pytest.raises(InputError, match=message):
        opened(FOREIGN / given, step)


def test_two_prefixes_in_one_folder_are_both_named(copy_of):
    folder = copy_of("five-file")
    shutil.copy(folder / "latest-model.th", folder / "iter-4-model.th")
    with pytest.raises(InputError, match=r"iter-4-model\.th and latest-model\.th"):
        opened(folder)


def test_another_trainers_folder_that_looks_like_ours():
    Path("checkpoints/step-00000005").mkdir(parents=True)
    Path("run.json").write_text("{}")
    shutil.copy(FOREIGN / "split/pytorch_model_ema.pt", "checkpoints/step-00000005/weights.pt")
    assert opened(".").layout == "bare"


def test_deepspeed_tags():
    content = {"module": load(FOREIGN / "split/pytorch_model_module.pt")}
    for tag in ("9.pt", "10.pt"):
        Path("checkpoints", tag).mkdir(parents=True)
        torch.save(content, f"checkpoints/{tag}/mp_rank_00_model_states.pt")
        Path("checkpoints", tag, "zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    assert opened(".").step == 10
    Path("checkpoints/latest").write_text("9.pt\n")
    assert [opened(given).step for given in (".", "checkpoints", "checkpoints/latest")] == [9] * 3
    assert opened("checkpoints/10.pt").step == 10
    Path("checkpoints/latest").write_text("11.pt")
    with pytest.raises(InputError, match=r"names the tag 11\.pt"):
        opened("checkpoints")


def test_of_score_sde_files_the_latest_step_wins(copy_of):
    folder, ema = copy_of("score-sde"), {"shadow_params": []}
    (folder / "checkpoints").mkdir()
    for number, step, latest in [(9, 8, 9), (10, 20, 20)]:
        content = {"model": {"w": torch.ones(1)}, "ema": ema, "step": step}
        torch.save(content, folder / f"checkpoints/checkpoint_{number}.pth")
        assert opened(folder).step == latest


def test_five_files_with_a_truncated_log(copy_of):
    folder = copy_of("five-file")
    torch.save({"last_epoch": 8}, folder / "latest-sched.th")
    with (folder / "latest-log.jsonl").open("a") as log:
        log.write('{"type": "train_loss", "best_fid": 1')
    source = opened(folder)
    assert (source.step, source.best_score) == (8, 41.5)


@pytest.mark.parametrize(
    ("names", "plain"),
    [
        (["module._orig_mod.a.module.w"], ["a.module.w"]),
        (["_orig_mod.module.submodule.w"], ["submodule.w"]),
        (["module.w", "head.w"], ["module.w", "head.w"]),
    ],
)
def test_only_leading_wrappers_are_stripped(names, plain):
    assert list(strip_wrappers(dict.fromkeys(names))) == plain


def test_pairing_never_guesses():
    weights = {name: torch.zeros(size) for name, size in [("a", 2), ("b", 2), ("c", 3)]}
    weights["tied"] = weights["c"]
    two, three = torch.Size([2]), torch.Size([3])
    assert pairings([[two, two, three]], weights, []) == [[["a", "b", "c"]]]
    assert pairings([[None, three]], weights, []) == [[[None, "c"]]]
    assert pairings([[two, three]], weights, []) == []
    assert pairings([[two, three]], weights, [[["a", "b"]], [["b", "c"]]]) == [[["b", "c"]]]
    assert pairings([[three, two]], weights, []) == []
    assert pairings([[three], [three]], weights, []) == []


def test_descriptions(parent):
    def described(location, *keys):
        description = json.loads(json.dumps(describe_source(location, print), allow_nan=False))
        return [description[key] for key in ("layout", "step", "parts", *keys)]

    everything = ["raw", "ema", "optimizer"]
    assert described(FOREIGN / "five-file", "epoch") == [
        "five-file",
        12,
        [*everything, "scaler"],
        3,
    ]
    assert described(FOREIGN / "restart-v1", "examples") == ["restart-v1", 10, everything, 54]
    assert described(FOREIGN / "split", "elements") == ["split", None, ["raw", "ema"], 109]
    ours = ["unbroken", 5, ["raw", "ema", "ema2", "optimizer", "recipe"], 101]
    assert described(parent / "checkpoints/step-00000005", "examples") == ours
    with pytest.raises(InputError, match=r"no checkpoint at .* no file that ends in"):
        describe_source(parent / "samples", print)


def test_our_own_checkpoints_are_verified_wherever_they_lie(parent):
    events = []
    shutil.copytree(parent, "run")
    flip_a_bit("run", "checkpoints/step-00000014/model.th")
    assert opened("run/checkpoints", events=events).step == 10
    assert "model.th does not match its checksum" in events[0].text
    Path("run/checkpoints/step-00000005").rename("kept")
    assert opened("kept").step == 5
    with pytest.raises(DamageError, match=r"model\.th"):
        opened("run/checkpoints/step-00000014/model.th")
