from unbroken.rundir.reading import read_log
from unbroken.storage import open_folder


def test_a_log_that_is_joined_meanwhile_gives_each_row_once(monkeypatch):
    folder, row = open_folder("run"), b'{"event": "train", "step": 1}\n'
    folder.write("log.jsonl", row)
    reads = iter([row + row, None, row])

    def read(log):
        if (data := next(reads)) is None:
            raise FileNotFoundError
        return data

    monkeypatch.setattr(type(folder.log("log.jsonl")), "read", read)
    assert read_log(folder) == row
