import base64
import hashlib
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.looking import edit, report
from tests.support.runs import log
from unbroken.reports.history import read_history
from unbroken.run.log_format import json_line
from unbroken.run.log_reader import LogReader
from unbroken.samples import Images

HOSTILE = """</script></style></svg><img src=//x onerror='alert(1)'>"$\\frac{$&{{7*7}}"""


def write_log(run, losses, first=1):
    rows = ({"event": "train", "step": s, "train_loss": x} for s, x in enumerate(losses, first))
    (run / "log.jsonl").write_bytes(b"".join(map(json_line, rows)))


def logged(run, event, name):
    return {row["step"]: f"{row[name]:.5g}" for row in log(run, event)}


def test_a_run(run):
    page = report(run)
    lines = page.lines()
    assert lines["Training loss"] == {"train_loss": logged(run, "train", "train_loss")}
    assert lines["Learning rate"] == {"lr": logged(run, "train", "lr")}
    assert lines["Largest gradient norm"] == {
        "grad_norm_max": logged(run, "train", "grad_norm_max")
    }
    assert list(lines["Validation loss"]) == ["val_loss", "val_loss_ema", "val_loss_ema2"]
    assert (
        lines["val_l1"]["val_l1_ema2"].items() >= logged(run, "validation", "val_l1_ema2").items()
    )
    assert page.find("resumes")[0]["d"] == "M428 0 428 1000"  # 6 of 14 steps along
    pictures = [base64.b64decode(img["src"].partition(",")[2]) for img in page.find("img")]
    assert pictures == [file.read_bytes() for file in sorted(run.glob("samples/*.png"))]
    assert "weight_decay 0.1" in page.text


def test_the_page_needs_nothing_else_and_its_policy_allows_its_script(run, sweep):
    page = report("runs")
    links = [element[key] for element in page.elements for key in ("src", "href") if key in element]
    assert links
    assert all(link.startswith("data:") for link in links)
    assert not re.search(r"://|url\(|@import", page.source)
    (script,) = re.findall(r"<script>(.*?)</script>", page.source, re.DOTALL)
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in page.source


def test_several_runs_share_charts_and_their_differences_come_first(run):
    other = shutil.copytree(run, run.parents[1] / "other" / "run")
    settings = json.loads((run / "run.json").read_text())["settings"]
    edit(other / "run.json", settings=settings | {"lr": 0.5, "extra": "yes"})
    page = report(run, other, run)
    assert list(page.lines()["Validation loss"]) == ["runs/run", "other/run"]
    assert "differ runs/run other/run lr 0.02 0.5 extra 'yes' Settings that they share" in page.text


def test_users_text_is_escaped(run, sweep):
    plain = report("runs", "runs/sweep/trials/0001")
    for file in sweep.rglob("*.json*"):
        file.write_text(file.read_text().replace('"lr"', json.dumps(HOSTILE)))
    edit(sweep / "ledger/0001.json", values={HOSTILE: HOSTILE}, error=HOSTILE)
    with (run / "log.jsonl").open("ab") as file:
        file.write(json_line({"event": "validation", "step": 14, HOSTILE: 1.0}))
    record = json.loads((run / "run.json").read_text())
    record["settings"]["data"] = record["recipe"]["class_name"] = HOSTILE
    edit(run / "run.json", **record, lineage={"source": HOSTILE})
    edit(run / "attempts/0002.json", changes=[HOSTILE], reason=HOSTILE, status=HOSTILE)
    run = run.rename(run.with_name(HOSTILE.replace("/", "")))

    for page in (report(run), report("runs", "runs/sweep/trials/0001")):
        assert HOSTILE in page.text
        assert HOSTILE in page.lines()
        assert "<img src=" + "//x" not in page.source
        assert len(page.find("script")) == 1
        assert {key for e in page.elements for key in e} <= {k for e in plain.elements for k in e}


def test_a_long_log_keeps_its_spikes_and_makes_a_small_page(run, monkeypatch):
    monkeypatch.setattr("unbroken.run.log_reader.BLOCK_BYTES", 100_000)
    losses = [1.0] * 40_000
    losses[12_344], losses[30_000] = 777.0, 0.125
    write_log(run, losses)
    page = report(run)
    points = page.lines()["Training loss"]["train_loss"]
    odd = {step: text for step, text in points.items() if text != "1"}
    assert odd == {12_400: "8.76 (1 to 777)", 30_100: "0.9912 (0.125 to 1)"}
    heights = list(map(int, page.find("band")[0]["d"][1:-1].split()[1::2]))
    assert 0 < min(heights) < 50 < 950 < max(heights) < 1000
    assert len(page.source) < 60_000


@pytest.mark.parametrize(
    "damage", [b'{"event": "tr', b"null\n", b"\0\0\xff\n", b"\n[1]\n", b'{"step": "x"}\n', b"{}\n"]
)
def test_a_torn_or_damaged_line_costs_only_itself(damage):
    rows = [json_line({"event": "train", "step": step, "lr": step / 2}) for step in range(1, 6)]
    for place in range(6) if damage.endswith(b"\n") else [5]:
        history = read_history(LogReader(b"".join([*rows[:place], damage, *rows[place:]])))
        assert history.curves["lr"].means.tolist() == [0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize(
    ("losses", "first", "steps"),
    [
        ([], 1, None),
        ([np.nan, np.inf], 1, None),
        ([0.0], 0, [0]),
        ([1.0, np.nan, 1.0], 41_237, [41_237, 41_239]),
        ([1e308, -1e308, 5e-324], 1, [1, 2, 3]),
        ([1e-30, 1e38], 1, [1, 2]),
    ],
)
def test_odd_logs_and_no_previews(run, losses, first, steps):
    shutil.rmtree(run / "samples")
    write_log(run, losses, first)
    page = report(run)
    assert not page.find("img")
    if steps is None:
        assert "No value has been logged yet" in page.text
    else:
        assert list(page.lines()["Training loss"]["train_loss"]) == steps
        assert all(0 <= int(n) <= 1000 for n in page.find("line")[0]["d"][1:].split())
        assert len(page.find("up")) >= 2


def test_hundreds_of_large_previews_are_reduced_to_a_few_small_ones(run):
    noise = np.random.default_rng(0).integers(0, 256, (1, 400, 400, 3), np.uint8)
    (run / "samples/step-00000020.png").write_bytes(Images(noise).encode(".png"))
    for step in range(21, 300):
        (run / f"samples/step-{step:08d}.png").symlink_to("step-00000020.png")
    (run / "samples/step-00000007.png").write_bytes(b"\x89PNG\r\n\x1a\n torn")
    page = report(run)
    pictures = page.find("img")
    assert (len(pictures), pictures[-1]["alt"]) == (9, "Samples of run at step 299")
    assert (
        Image.open(io.BytesIO(base64.b64decode(pictures[0]["src"].partition(",")[2]))).width == 404
    )
    assert len(page.source) < 2_000_000
