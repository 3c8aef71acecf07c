"""Random histories of commands and kills, each held against what every command promises.

- A command that is refused changes nothing.
- One that is killed has either not begun or is committed, and repeating it equals doing it once.
- No file of the user's is lost.
- In the end, the run equals a straight run of its own config.yaml.
"""

import collections
import contextlib
import functools
import io
import os
import random
import re
import tempfile
from unittest import mock

import unbroken
from tests.support import steered
from tests.support.runs import log, path_of, steps, values
from unbroken.checkpointing.manifest import best_first
from unbroken.debugging.verify import verify
from unbroken.run.revision import JOURNAL, settle
from unbroken.run.run import RunReader
from unbroken.settings.text import dump_mapping, read_mapping_in
from unbroken.storage import open_folder

_FEATURES = (
    [{"lr_schedule": "wsd", "lr_decay_fraction": 0.4}, {"warmup_steps": 3}],
    [{"ema_sigma_rel": [0.05, 0.1], "ema_snapshots": 3}, {"ema_rate": 0.9}],
    [{"keep_best_metric": "val_grade", "keep_best_mode": "max"}] * 2,
    [{"early_stop_patience": 3}],
    [{"keep_last": 1}, {"keep_last": None}],
    [{"keep_every_updates": 4}, {"keep_every_updates": 3}],
    [{"checkpoint_every_updates": 1}],
    [{"save_frozen": "once"}],
    [{"sharding": "optimizer"}, {"sharding": "model"}],
    [{"sample_every_updates": 4, "preview_count": 1}],
    [{"changes": {5: {"lr": 0.02}}}, {"skip_steps": [3]}],
    [{"drop_last": True}],
)
# A command that commits does so within its first few dozen operations.
_KILL_WITHIN = (25, 60, 60, 200)


def check_history(seed, storage, length=8):
    """`storage` is an empty RewindableDisk or RewindableS3. Returns counts of what happened."""
    history = _History(random.Random(seed), storage)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            history.live(length)
    except BaseException as error:
        error.add_note("\n  ".join([f"In the history of seed {seed}:", *history.story]))
        raise
    return history.counts


class _History:
    def __init__(self, chance, storage):
        self.chance, self.storage = chance, storage
        self.run = storage.uri("run")
        self.story, self.notes, self.counts = [], [], collections.Counter()
        self.settings = {}
        for options in _FEATURES:
            self.settings |= chance.choice([*options, {}, {}][: max(len(options) + 1, 3)])
        if self.settings.get("sharding") == "model":
            self.settings.pop("save_frozen", None)  # which it refuses
        self.first = {"settings": self.settings}  # the arguments of the run's `train` command

    def live(self, length):
        chance = self.chance
        if chance.random() < 0.3:
            self.do(self.train(settings=self.settings | {"noise": -1}), must_repeat=True)
        self.do(self.train(stop_at=chance.choice([4, 6, 7, None])), must_repeat=True)
        commands = [self.go_on, self.go_back, self.extend, self.edit_config, self.leave_a_note]
        commands += [self.change, self.change, self.be_refused, self.prune, self.fork]
        for _ in range(length):
            if command := chance.choice(commands)():
                self.do(command)
        self.resume()()
        self.compare_with_a_straight_run()

    # The commands

    def train(self, **arguments):
        arguments = self.first | arguments | {"run_dir": self.run, "local": True}
        return functools.partial(unbroken.train, steered.__file__, **arguments)

    def resume(self, settings=None, **flags):
        return functools.partial(unbroken.resume, self.run, settings, local=True, **flags)

    def go_on(self):
        if self.chance.random() < 0.3:
            return self.train()
        free = [None, {"keep_last": 3}, {"checkpoint_every_updates": 3}]
        free += [{"early_stop_patience": None}]
        return self.resume(self.chance.choice(free), stop_at=self.some_later_step())

    def go_back(self):
        step = self.some_checkpoint()
        return self.resume(from_step=step, stop_at=self.chance.choice([step, step + 3, None]))

    def change(self):
        entry = self.chance.choice(
            [{"lr": 0.01}, {"lr": 0.05}, {"batch_size": 8}, {"noise": 0.3}, {"skip_steps": [8]}]
        )
        step = self.chance.choice([None, self.some_checkpoint()])
        return self.resume(entry, change=True, from_step=step, stop_at=self.some_later_step(step))

    def extend(self):
        more = {"max_steps": self.stored()["max_steps"] + self.chance.choice([3, 4, -1])}
        return self.resume(more, change=self.chance.random() < 0.5, stop_at=self.some_later_step())

    def edit_config(self):
        folder = open_folder(self.run)
        edit = self.chance.choice([{"keep_last": 4}, {"hang_timeout": 900.0}])
        self.story.append(f"edit config.yaml: {edit}")
        folder.write("config.yaml", dump_mapping(read_mapping_in(folder, "config.yaml") | edit))
        assert self.outcome(self.resume(stop_at=self.some_later_step())) == "done"
        assert edit.items() <= self.stored().items()

    def be_refused(self):
        step = self.some_checkpoint()
        if step and self.chance.random() < 0.5:
            command = self.resume({"keep_last": 5}, from_step=step)
            with mock.patch.dict(os.environ, {steered.MORE_DATA: "1"}):
                assert self.do(command, kills=False) == "refused"
        else:
            command = self.resume({"noise": -1}, change=True, from_step=step)
            is_tried = step + 1 not in (self.stored()["skip_steps"] or ())
            assert not is_tried or self.do(command) == "refused"

    def leave_a_note(self):
        name = self.chance.choice(["notes.txt", "merged.th", "eval/scores.json"])
        place = path_of(self.chance.choice(steps(self.run)))
        note = f"note {len(self.notes)}".encode()
        if not open_folder(self.run).stamp(path := f"{place}/{name}"):
            self.story.append(f"write {path}")
            open_folder(self.run).write(path, note)
            self.notes.append(note)

    def prune(self):
        return functools.partial(unbroken.prune, self.run)

    def fork(self):
        """The history goes on in the fork."""
        step, stored = self.some_checkpoint(), self.stored()
        if not 0 < step < stored["max_steps"] or "init_from" in self.first:
            return
        source, self.run, former = self.run, self.storage.uri("fork"), self.first
        self.first = {"config": self.storage.uri("fork.yaml"), "init_from": source}
        open_folder(self.storage.uri("")).write("fork.yaml", dump_mapping(stored))
        self.first |= {"init_step": step, "keep_progress": True}
        if self.do(self.train(stop_at=self.some_later_step(step)), must_repeat=True) == "refused":
            assert stored["early_stop_patience"]  # which ends it where it would begin
            self.run, self.first = source, former

    def some_checkpoint(self):
        lineage = RunReader(self.run).record.lineage
        first = lineage["first_step"] if lineage else 0
        return self.chance.choice([step for step in {first, *steps(self.run)} if step >= first])

    def some_later_step(self, step=None):
        step = max(steps(self.run), default=0) if step is None else step
        return self.chance.choice([step + 1, step + 2, step + 3, None])

    def stored(self):
        return RunReader(self.run).record.settings

    # The promises

    def do(self, command, must_repeat=False, kills=True):
        """Do it once. Then perhaps go back to a kill on the way, and perhaps repeat it."""
        chance, storage, outcomes = self.chance, self.storage, []
        arguments = [*command.args[1:], command.keywords]
        self.story.append(f"{command.func.__name__} {arguments}")
        before = storage.contents()
        fatal = chance.randint(1, chance.choice(_KILL_WITHIN))
        killed = storage.left_by_kill(fatal, lambda: outcomes.append(self.outcome(command)))
        self.story[-1] += f": {outcomes[0]}"
        self.counts[outcomes[0]] += 1
        once, after = self.summary(), storage.contents()
        if outcomes == ["refused"] and not _has_journal(before):
            assert _lasting(after) == _lasting(before)
        if not (killed and kills) or _lasting(killed) == _lasting(after):
            return outcomes[0]

        self.story.append(f"  the same, killed before operation {fatal}")
        self.counts["kills in a commit" if _has_journal(killed) else "other kills"] += 1
        storage.restore(killed)
        if must_repeat or chance.random() < 0.6:
            self.story.append("  and repeated")
            assert [self.outcome(command)] == outcomes
            again = self.summary()
            if not once["rolled back"].keys() - _rolled_back(before, self.run):
                again["rolled back"] = once["rolled back"]  # only the repeat had steps to undo
            assert again == once, [key for key in once if once[key] != again[key]]
        elif command.func is not unbroken.prune and not _has_journal(before):
            settle(open_folder(self.run))
            now = storage.contents()
            is_committed = _records(now) == _records(after) and (
                _rolled_back(now, self.run) == _rolled_back(after, self.run)
            )
            assert is_committed or _lasting(now) == _lasting(before)
            storage.restore(killed)  # the next command must do without that help
            if not (steps(self.run) and chance.random() < 0.5) or _has_journal(killed):
                self.story.append("  and resumed")
                assert self.outcome(self.after_kill()) == "done"
        return outcomes[0]

    def after_kill(self):
        """Through an edit of config.yaml, which must undo neither the edit nor the commit."""
        folder = open_folder(self.run)
        edited = read_mapping_in(folder, "config.yaml") | {"loader_workers": 0, "keep_last": 6}
        folder.write("config.yaml", dump_mapping(edited))
        return self.resume(stop_at=self.some_later_step())

    def outcome(self, command):
        try:
            command()
        except unbroken.InputError as error:
            self.story.append(f"  {error}")
            return "refused"
        finally:
            self.counts["commands"] += 1
        return "done"

    def summary(self):
        run, contents = RunReader(self.run), self.storage.contents()
        assert set(self.notes) <= set(contents.values())
        if not (record := run.read_record()):
            return {"rolled back": {}, "left": _lasting(contents)}
        asides = {
            name: run.folder.child(f"rolled-back/{name}") for name in run.folder.list("rolled-back")
        }
        return {
            "record": record,
            "config": read_mapping_in(run.folder, "config.yaml"),
            "checkpoints": _checkpoints(run.checkpoints),
            "snapshots": _checkpoints(run.snapshots),
            "log": [row | {"elapsed_s": 0} for row in log(self.run)] if steps(self.run) else [],
            "rolled back": {n: _checkpoints(RunReader(f).checkpoints) for n, f in asides.items()},
        }

    def compare_with_a_straight_run(self):
        with tempfile.TemporaryDirectory() as straight:
            every_step = {"keep_last": None, "checkpoint_every_updates": 1}
            config = open_folder(self.run).uri("config.yaml")
            unbroken.train(
                steered.__file__, every_step, config=config, run_dir=straight, local=True
            )
            first = self.first.get("init_step", 0)  # whose checkpoint lacks the latest rate
            for step in set(steps(self.run)) - {first}:
                differing = values(self.run, step).items() ^ values(straight, step).items()
                assert not differing, (step, sorted(dict(differing)))
            assert _standing(self.run) == _standing(straight)
            ours, theirs = (
                [row | {"elapsed_s": 0} for row in log(run, "train") if row["step"] > first]
                for run in (self.run, straight)
            )
            assert ours == theirs, (ours, theirs)
        said = []
        assert verify(self.run, said.append), said
        self.summary()


def _standing(run):
    """Its end, its count towards an early stop, and its best step."""
    manifests = RunReader(run).checkpoints.manifests()
    last = manifests[max(manifests)]
    return last.step, last.details.plateau, best_first(manifests.values())[0].step


def _checkpoints(reader):
    return {step: (each.files, each.score) for step, each in reader.manifests().items()}


def _lasting(contents):
    """The files, apart from the claims of launches and from drafts that no reader looks at."""
    passing = re.compile(r"/$|(^|/)\.(owner/|unfinished)")
    return {name: data for name, data in contents.items() if not passing.search(name)}


def _has_journal(contents):
    return any(name.endswith(JOURNAL) for name in contents)


def _records(contents):
    return {name: data for name, data in contents.items() if name.endswith("run.json")}


def _rolled_back(contents, run):
    pattern = rf"{open_folder(run).location.name}/rolled-back/(\d+)/run\.json"
    return {match[1] for name in contents if (match := re.fullmatch(pattern, name))}
