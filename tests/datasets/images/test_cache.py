import errno
import os
import pickle
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.datasets.images.samples import IMAGES, contents, expected, in_class_folders, write
from tests.support.processes import Process
from tests.support.runs import bits, train
from unbroken import InputError, load_images


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", str(tmp_path / "cache"))


def cached_files():
    return sorted(file.suffix or file.name[:11] for file in Path("cache").glob("*/*/*"))


def test_processes_that_start_together_decode_once():
    write("set", in_class_folders())
    group = [Process(load_images, "set") for _ in range(3)]
    assert "".join(process.succeeds() for process in group).count("Decoding images 20/20") == 1


def load_and_die():
    def sync(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").is_file():
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = sync
    load_images("set")


def test_a_kill_leaves_no_usable_entry():
    write("set", in_class_folders())
    assert Process(load_and_die).wait() == -signal.SIGKILL
    assert ".unfinished" in cached_files()
    assert list(map(contents, load_images("set"))) == expected()
    assert cached_files() == [".bin", "lock"]


@pytest.mark.parametrize("kept", [0, 9, 100, -32, -8])
def test_an_entry_that_was_cut_short_is_rebuilt(kept):
    load_images(write("set", in_class_folders()))
    file = next(Path("cache").rglob("*.bin"))
    file.write_bytes(file.read_bytes()[:kept])
    assert list(map(contents, load_images("set"))) == expected()


def overwrite(offset):
    """In place, so that processes which have mapped the file see it too."""
    with next(Path("cache").rglob("*.bin")).open("r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("when", ["between loads", "in use"])
@pytest.mark.parametrize("offset", [5, IMAGES.size], ids=["pixel", "label"])
def test_a_flipped_bit_never_reaches_the_reader(when, offset, capsys):
    sets = load_images(write("set", in_class_folders()))
    other_process = pickle.loads(pickle.dumps(sets))
    overwrite(offset)
    capsys.readouterr()
    found = sets if when == "in use" else load_images("set")
    assert list(map(contents, found)) == list(map(contents, other_process)) == expected()
    assert [data.fingerprint for data in found] == [data.fingerprint for data in sets]
    assert capsys.readouterr().err.count(".bin is damaged, and is made again") == 1


def test_damaged_checksums_and_class_names_are_not_believed():
    classes = load_images(write("set", in_class_folders()))[0].classes
    overwrite(-20)
    assert list(map(contents, load_images("set"))) == expected()
    overwrite(next(Path("cache").rglob("*.bin")).read_bytes().index(b'"classes": ["') + 13)
    assert load_images("set")[0].classes == classes


def test_damage_is_not_mended_from_data_that_has_changed():
    np.save("set.npy", IMAGES)
    sets = load_images("set.npy")
    overwrite(0)
    np.save("set.npy", 255 - IMAGES)
    with pytest.raises(InputError, match="has changed since it was loaded"):
        list(map(contents, sets))


def test_a_run_whose_loader_workers_meet_damage_keeps_its_bits():
    np.save("set.npy", IMAGES)
    settings = {"data": "set.npy", "max_steps": 2, "width": 8, "sample_every_updates": None}
    train("whole", "edm", **settings)
    train("run", "edm", stop_at=1, **settings)
    for image in range(3):
        overwrite(image * IMAGES[0].size)
    Process(resume_edm, settings | {"loader_workers": 2}).succeeds()
    assert bits("run") == bits("whole")


def resume_edm(settings):
    train("run", "edm", **settings)


def test_an_edit_that_keeps_size_and_date_replaces_the_entry():
    np.save("set.npy", IMAGES)
    before, status = load_images("set.npy")[0], Path("set.npy").stat()
    np.save("set.npy", 255 - IMAGES)
    os.utime("set.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load_images("set.npy")[0]
    assert after.fingerprint != before.fingerprint
    assert contents(after)[0] == expected(255 - IMAGES)[0][0]
    assert contents(before)[0] == expected()[0][0]
    assert cached_files() == [".bin", "lock"]


def test_the_pixels_are_never_all_in_memory():
    np.savez_compressed("set.npz", np.zeros((2000, 128, 128), np.uint8))  # 33 MB
    tracemalloc.start()
    copy = pickle.loads(pickle.dumps(load_images("set.npz")[0]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    copy[-1][0].add_(1)
    assert (len(copy), copy[-1][0].max()) == (1800, 0)


def test_a_cache_that_cannot_be_written_says_what_to_set():
    Path("cache").touch()
    with pytest.raises(InputError, match="Set UNBROKEN_CACHE_DIR"):
        load_images(write("set", in_class_folders()))


def test_a_cache_that_fills_up_is_not_blamed_on_the_data(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = shutil.make_archive("set", "gztar", write("set", in_class_folders()))
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(InputError, match=r"No space left on device\. Set UNBROKEN_CACHE_DIR"):
        load_images(path)


def test_runs_and_the_cache_inside_the_data_are_no_part_of_it(capsys):
    write(".", in_class_folders() | {"0/run.json": b'{"format_version": 1, "seed": 0}'})
    settings = {"max_steps": 1, "width": 8, "preview_count": 1, "sampler_steps": 2}
    train("runs/first", "edm", data=".", **settings)
    assert list(Path("runs").rglob("*.png"))
    capsys.readouterr()
    assert list(map(contents, load_images("."))) == expected()
    assert "Decoding" not in capsys.readouterr().err
