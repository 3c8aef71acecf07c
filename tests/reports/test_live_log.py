from unbroken.run.run import RunReader
from unbroken.storage import open_folder


def test_a_log_whose_chunks_are_joined_during_the_read_gives_each_row_once(s3, monkeypatch):
    folder = open_folder(s3.uri("run"))
    rows = [b'{"event": "train", "step": %d, "lr": 0}\n' % step for step in (1, 2, 3)]
    log, read = folder.log("log.jsonl"), folder.read
    folder.write("log.jsonl", rows[0])
    log.append(len(rows[0]), rows[1])
    log.append(2 * len(rows[0]), rows[2])

    def join_then_read(name, *span):
        folder.write("log.jsonl", b"".join(rows))  # the chunks are not deleted yet
        return read(name, *span)

    def delete_then_read(name, *span):
        monkeypatch.setattr(folder, "read", read)
        log.compact()
        return read(name, *span)

    for meddle in (join_then_read, delete_then_read):
        folder.write("log.jsonl", rows[0])
        monkeypatch.setattr(folder, "read", meddle)
        assert [line.text for line in RunReader(folder).read_log().after(0)] == rows
