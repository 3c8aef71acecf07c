"""Text is tokenised once, whoever asks and whatever is killed, in memory that does not grow."""

import os
import pickle
import signal
import tracemalloc
from pathlib import Path

import pytest

from tests.datasets.text.samples import chats, documents, prose, stream, tiny_tokenizer, write_lines
from tests.support.processes import Process, wait_for
from unbroken import InputError, load_text

TEXTS = [f"{number} {'word ' * 10_000}" for number in range(30)]


class Noting:
    """It notes each document that it is given, in a file that all processes share."""

    def encode(self, text):
        if text.endswith("word "):
            if text.startswith("28 ") and os.environ.get("IS_MORTAL"):
                wait_for(lambda: any(f.stat().st_size for f in Path("cache").rglob("*.journal")))
                os.kill(os.getpid(), signal.SIGKILL)
            with Path("calls").open("a") as calls:
                print(text.split()[0], file=calls)
        return list(text.encode()[:50])


def load(is_mortal=False):
    if is_mortal:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # or all is begun at once
        os.environ["IS_MORTAL"] = "1"
    return load_text("a.jsonl", Noting(), 7)[0]


def calls():
    numbers = sorted(map(int, Path("calls").read_text().split()))
    Path("calls").write_text("")
    return numbers


def entries():
    return sorted(Path("cache").rglob("*.bin"), key=lambda file: -file.stat().st_size)


@pytest.mark.thorough
def test_processes_that_ask_at_once_tokenise_once_for_any_length():
    write_lines("a.jsonl", "text", TEXTS)
    for process in [Process(load) for _ in range(2)]:
        assert process.wait() == 0, process.output
    load_text("a.jsonl", Noting(), 9)
    assert calls() == [*range(30)]
    assert not entries()[0].parents[1].stat().st_mode & 0o077


@pytest.mark.slow
def test_after_a_kill_it_goes_on_and_leaves_only_the_tokens(monkeypatch):
    write_lines("a.jsonl", "text", TEXTS)
    killed = Process(load, True)
    assert killed.wait() == -signal.SIGKILL, killed.output
    (journal,) = Path("cache").rglob("*.journal")
    os.truncate(journal, journal.stat().st_size - 3)
    calls()
    tokens = stream(load())
    again = calls()
    assert 0 < again[0] < 28
    assert again == [*range(again[0], 30)]
    assert {file.suffix for file in journal.parent.iterdir()} == {".bin", ""}
    assert len(list(journal.parent.iterdir())) == 2  # with the lock
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "other")
    assert stream(load()) == tokens


def test_other_text_and_another_tokenizer_or_template_give_other_tokens():
    data, tokenizer = write_lines("a.jsonl", "messages", chats(12)), tiny_tokenizer()
    prints = [load_text(data, tokenizer, 64)[0].fingerprint]
    tokenizer.add_tokens(["say 1"])
    prints.append(load_text(data, tokenizer, 64)[0].fingerprint)
    tokenizer.chat_template = f"Hello{tokenizer.chat_template}"
    prints.append(load_text(data, tokenizer, 64)[0].fingerprint)
    write_lines(data, "messages", chats(13))
    prints.append(load_text(data, tokenizer, 64)[0].fingerprint)
    assert len(set(prints)) == 4


@pytest.mark.parametrize("entry", [0, 1], ids=["tokens", "plan"])
def test_damage_is_mended_while_it_is_read(entry):
    sets = load_text(write_lines("a.jsonl", "messages", chats(20)), tiny_tokenizer(), 64)
    tokens = stream(sets[0])
    with entries()[entry].open("r+b") as file:
        file.seek(9)
        file.write(b"\xff\xff")
    assert stream(sets[0]) == tokens


def test_a_copy_without_the_cache_refuses_changed_text(monkeypatch):
    train, _ = load_text(write_lines("a.jsonl", "text", documents(20)), "characters", 8)
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "second")
    assert stream(pickle.loads(pickle.dumps(train))) == stream(train)
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "third")
    write_lines("a.jsonl", "text", documents(21))
    with pytest.raises(InputError, match="has changed since it was loaded"):
        pickle.loads(pickle.dumps(train))[0]


def test_memory_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr("unbroken.datasets.text.tokenising._MOST_THREADS", 1)
    monkeypatch.setattr("unbroken.datasets.sources.shard_index._READ_BYTES", 2**16)
    peaks, text = [], prose(25_000)
    for copies in (10, 100):
        Path(f"{copies}.txt").write_text(text * copies)
        tracemalloc.start()
        load_text(f"{copies}.txt", "bytes", 64)[0][0]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 90 * len(text) / 2
