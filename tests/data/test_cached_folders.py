import pytest

from fastdg.common.cached_folders import cached_folder


@pytest.mark.parametrize("harm", [lambda file: file.write_bytes(b"\0\0"), lambda file: file.unlink()])
def test_a_folder_is_filled_once_and_again_after_damage(tmp_path, harm):
    fills = []

    def fill(folder):
        fills.append(folder)
        (folder / "inner").mkdir()
        (folder / "inner/file").write_bytes(b"right")

    file = cached_folder(tmp_path / "kept", fill) / "inner/file"
    assert cached_folder(tmp_path / "kept", fill) == tmp_path / "kept" and len(fills) == 1
    harm(file)
    cached_folder(tmp_path / "kept", fill)
    assert file.read_bytes() == b"right" and len(fills) == 2
