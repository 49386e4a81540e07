import os
import shutil

import numpy as np
import pytest

from fastdg.config.schema import DataConfig
from fastdg.data import header_cache, headers
from fastdg.data.indexing import build_index
from tests.support.images import picture


@pytest.fixture
def opened(digits, tmp_path, monkeypatch, cache):
    """Indexes a copy of the digits, and says which files that opened."""
    shutil.copytree(digits, tmp_path / "data")
    monkeypatch.setattr(header_cache, "WORTH_CACHING", 1)
    read, paths = headers.read_header, []
    monkeypatch.setattr(headers, "read_header", lambda path, plain: paths.append(path) or read(path, plain))

    def index(**keys):
        paths.clear()
        return build_index(tmp_path / "data", DataConfig(**keys)), [
            os.path.relpath(path, tmp_path / "data") for path in paths
        ]

    return index


def test_only_what_has_changed_is_read_again(opened, tmp_path, cache):
    root = tmp_path / "data"
    assert len(opened()[1]) == 400 and opened()[1] == []
    times = (root / "pen/1/000.jpg").stat()
    (root / "pen/1/000.jpg").write_bytes(bytes(times.st_size))
    os.utime(root / "pen/1/000.jpg", ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` would leave it
    picture(0, 50, 20).save(root / "neon/2/003.png")
    picture(0).save(root / "neon/2/new.png")
    (root / "poster/3/000.jpg").rename(root / "poster/4/moved.jpg")
    (root / "collage/0/000.png").unlink()
    cached, again = opened()
    assert again == ["neon/2/003.png", "neon/2/new.png", "pen/1/000.jpg", "poster/4/moved.jpg"]
    assert opened()[1] == ["pen/1/000.jpg"]
    shutil.rmtree(cache)
    fresh, _ = opened()
    assert list(cached.files) == list(fresh.files) and np.array_equal(cached.headers, fresh.headers)


def test_other_keys_neither_spoil_nor_misuse_it(opened):
    assert [
        len(opened(**keys)[1]) for keys in ({"sources": ["pen"]}, {"sources": ["neon"]}, {}, {"pixels": "plain"}, {})
    ] == [100, 100, 200, 400, 0]


def test_a_damaged_or_unwritable_cache_costs_only_time(opened, cache, caplog):
    expected = opened()[0].headers
    (file,) = cache.rglob("*.npz")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-100], whole[:5000] + bytes(100) + whole[5100:]):
        file.write_bytes(damaged)
        index, again = opened()
        assert len(again) == 400 and np.array_equal(index.headers, expected)
    shutil.rmtree(cache)
    cache.touch()
    assert np.array_equal(opened()[0].headers, expected) and "Set XDG_CACHE_HOME" in caplog.text


def test_threads_join_in_on_a_slow_disk_and_do_each_row_once(monkeypatch):
    import threading
    import time

    monkeypatch.setattr(headers, "CHUNK", 3)
    done = []
    headers.in_chunks("waiting", 100, lambda rows: (time.sleep(0.2), done.append((rows, threading.get_ident()))))
    assert sorted(row for rows, _ in done for row in range(100)[rows]) == list(range(100))
    assert len({thread for _, thread in done}) > 2
