import re

import pytest
from torchvision.datasets import ImageFolder

from fastdg.data.index import build_index
from fastdg.errors import UserError
from tests.support.images import write_tree


def test_rows_are_in_imagefolders_order(tmp_path):
    names = ["b/2.png", "b/10.JPG", "b/z/1.bmp", "b/A/9.png", "b/a b.jpeg", "B/é.webp", "a-1/x.png", "a/x.png"]
    index = build_index(write_tree(tmp_path, [f"Real World/{name}" for name in names]))
    theirs = ImageFolder(tmp_path / "Real World")
    assert [(index.path(row), label) for row, label in enumerate(index.label)] == theirs.samples
    assert index.classes == theirs.classes and index.size.tolist() == [[12, 10]] * len(names)


def test_a_class_missing_from_one_domain_shifts_no_label(tmp_path):
    index = build_index(write_tree(tmp_path, ["x/cat/1.png", "x/dog/1.png", "x/eel/1.png", "y/eel/1.png"]))
    assert (index.domain.tolist(), index.label.tolist()) == ([0, 0, 0, 1], [0, 1, 2, 2])


def test_litter_is_ignored_and_a_bad_file_is_named(tmp_path, caplog):
    write_tree(tmp_path, ["x/cat/1.png", "x/cat/._1.png", "x/.hidden/1.png", "__MACOSX/x/1.png", "plots/loss.png"])
    (tmp_path / "x/cat/notes.txt").write_text("not an image")
    (tmp_path / "x/cat/page.jpg").write_text("<html>")
    (tmp_path / "x/cat/loop").symlink_to(tmp_path / "x/cat")
    assert build_index(tmp_path).files == ["x/cat/1.png"]
    assert "page.jpg: not an image" in caplog.text and "plots is not a domain" in caplog.text


@pytest.mark.parametrize(
    ("files", "root", "message"),
    [
        (["PACS/x/cat/1.png"], "pacs_", "Did you mean 'PACS'?"),
        (["1.png"], "1.png", "is not a folder"),
        (["photo/cat/1.png"], "photo", "one level too high"),
        ([], "", "no images in"),
    ],
)
def test_a_wrong_root_is_explained(tmp_path, files, root, message):
    with pytest.raises(UserError, match=re.escape(message)):
        build_index(write_tree(tmp_path, files) / root)
