import pytest

from fastdg.cli import main


@pytest.fixture
def report(tmp_path, capsys):
    def made(*options):
        capsys.readouterr()
        assert main(["report", str(tmp_path), *options]) == 0
        return capsys.readouterr().out

    return made
