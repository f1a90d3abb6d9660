from olmo_rl.store import mirror
from olmo_rl.store.files import write_atomically
from olmo_rl.store.folder import RunFolder


def test_the_rollouts_of_a_step_under_way_are_not_uploaded(tmp_path, monkeypatch):
    uploaded = []
    monkeypatch.setattr(mirror.io, "upload", lambda source, url, **options: uploaded.append(url))
    copy = mirror.Mirror("s3://bucket/run", str(tmp_path))
    folder = RunFolder(copy.local)
    for file in (folder.rollouts(1), folder.rollouts_draft):
        write_atomically(file, b"rows")
    copy.upload()
    assert uploaded == ["s3://bucket/run/rollouts/step000001.parquet"]
