from unbroken.run.run import RunReader
from unbroken.storage import open_folder


def test_a_log_whose_segments_are_joined_during_the_read_gives_each_row_once(s3):
    folder, log = open_folder(s3.uri("run")), open_folder(s3.uri("run")).log("log.jsonl")
    rows = [b'{"event": "train", "step": %d, "lr": 0}\n' % step for step in (1, 2)]
    log.append(0, rows[0])

    def join_then_read(name, *span):
        del folder.read
        log.append(len(rows[0]), rows[1])
        assert folder.stamp(name) is None
        return folder.read(name, *span)

    folder.read = join_then_read
    assert [line.text for line in RunReader(folder).read_log().after(0)] == rows
