import os
import shutil
import time

import numpy as np
import pytest

from fastdg.common.errors import UserError
from fastdg.common.kept import keeping
from fastdg.config.schema import DataConfig
from fastdg.data.index import building, headers, workers
from fastdg.data.index.building import build_index
from tests.support import layouts
from tests.support.images import picture


@pytest.fixture
def opened(digits, tmp_path, monkeypatch, cache):
    """Indexes a copy of the digits, and says which files that opened."""
    shutil.copytree(digits, tmp_path / "data")
    monkeypatch.setattr(building, "WORTH_CACHING", 1)
    read, paths = headers.read_header, []
    monkeypatch.setattr(headers, "read_header", lambda path, plain: paths.append(path) or read(path, plain))

    def index(**keys):
        paths.clear()
        return build_index(tmp_path / "data", DataConfig(**keys)), [
            os.path.relpath(path, tmp_path / "data") for path in sorted(paths)
        ]

    return index


def test_a_worker_keeps_its_index_for_other_targets_until_a_file_changes(opened, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "SETTLED", 0)
    with keeping():
        first, _ = opened(target="pen")
        shutil.rmtree(cache)
        second, again = opened(target="neon", pixel_range=[0, 9])
        assert again == [] and second.files is first.files and second.pixel_range == [0, 9]
        with pytest.raises(UserError, match="pencil"):
            opened(target="pencil")
        picture(0, 9, 9).save(tmp_path / "data/pen/1/000.jpg")
        assert not np.array_equal(opened()[0].headers, first.headers)
        picture(0, 9, 9).save(tmp_path / "data/pen/1/new.jpg")
        assert len(opened()[0].files) == len(opened(pixels="plain")[1]) == 401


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
    (file,) = cache.rglob("headers-*.npz")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-100], whole[:5000] + bytes(100) + whole[5100:]):
        file.write_bytes(damaged)
        index, again = opened()
        assert len(again) == 400 and np.array_equal(index.headers, expected)
    shutil.rmtree(cache)
    cache.touch()
    assert np.array_equal(opened()[0].headers, expected) and "Set XDG_CACHE_HOME" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("write", [layouts.domainbed, layouts.dassl_kfold, layouts.table])
def test_the_listing_is_kept_until_anything_that_it_came_from_changes(
    digits, tmp_path, monkeypatch, cache, caplog, write
):
    root, listings = tmp_path / "data", []
    write(digits, root)
    make = building.make_catalogue
    monkeypatch.setattr(building, "make_catalogue", lambda *given: listings.append(1) or make(*given))
    monkeypatch.setattr(building, "WORTH_CACHING", 1)

    def count(**keys):
        """The images, and whether they were listed."""
        listings.clear(), caplog.clear()
        index = build_index(root, DataConfig(rename={"eel": "x"}, **keys))
        assert "does not have: eel" in caplog.text
        return len(index.files), bool(listings)

    monkeypatch.setattr(building, "SETTLED", 3600 * 10**9)
    assert count() == count() == (400, True)
    monkeypatch.setattr(building, "SETTLED", 0)
    assert [count(), count(), count(sources=["pen"]), count(), count()] == [
        (400, True),
        (400, False),
        (100, True),
        (400, True),
        (400, False),
    ]
    time.sleep(0.02)  # the file system's clock is coarse
    if write is layouts.domainbed:
        shutil.copy(root / "pen/0/000.jpg", root / "pen/0/copy.jpg")
        assert count() == (401, True)
    else:
        (source,) = [*root.glob("splits/pen_crossval*"), *root.glob("*.csv")]
        source.write_text(source.read_text().replace("001.jpg", "gone.jpg"))
        assert count()[1] and build_index(root).skipped


def test_forked_workers_give_the_same_index(digits, tmp_path, monkeypatch):
    root = shutil.copytree(digits, tmp_path / "data")
    (root / "poster/9/000.jpg").write_text("<html>")
    alone = build_index(root)
    monkeypatch.setattr(workers, "WORTH_FORKING", 1)
    assert os.getpid() not in workers.in_chunks("asking", 3, 1, lambda rows: os.getpid())
    forked = build_index(root)
    assert np.array_equal(forked.headers, alone.headers) and forked.skipped == alone.skipped != []


def test_what_a_quiet_start_noted_is_said_by_a_later_one(opened, monkeypatch, caplog):
    monkeypatch.setattr(building, "SETTLED", 0)
    with caplog.at_level("ERROR", "fastdg"):
        opened(min_domain_size=101)
    monkeypatch.delattr(building, "list_images")
    with caplog.at_level("INFO", "fastdg"):
        opened(min_domain_size=101)
    assert "are now the domain 'pooled'" in caplog.text
