import numpy as np
import pytest

from fastdg.data.index import build_index
from fastdg.data.split import UNSEEN, hold_out, split_index
from fastdg.errors import UserError
from tests.support.images import write_tree


def test_holdout_is_the_authors_file_for_file(pacs_mini, pacs_holdout):
    index = build_index(pacs_mini)
    for seed, theirs in pacs_holdout.items():
        for target in ("cartoon", None):
            split = split_index(index, target, int(seed), 0.2)
            for domain, held in theirs.items():
                everything = {file for file in index.files if file.startswith(f"{domain}/")}
                held = {f"{domain}/{file}" for file in held}
                rest = (split.target if domain == target else split.train)[domain]
                assert {index.files[row] for row in rest} == everything - held
                assert domain == target or {index.files[row] for row in split.validation[domain]} == held


def test_seed_0_of_domain_0_shuffles_with_domainbeds_number():
    order = list(range(14))
    np.random.RandomState(894182419).shuffle(order)
    assert [part.tolist() for part in hold_out(14, 0, 0, 0.2)] == [order[:2], order[2:]]


def test_a_class_that_only_the_target_has_is_not_in_the_model(tmp_path, caplog):
    files = [f"{folder}/{n}.png" for folder in ("x/bee", "x/cat", "y/ant", "y/cat") for n in range(5)]
    split = split_index(build_index(write_tree(tmp_path, files)), "y", 0, 0.2)
    assert split.classes == ["bee", "cat"] and split.label[::5].tolist() == [0, 1, UNSEEN, 1]
    assert "only the target has the classes ant" in caplog.text


@pytest.mark.parametrize(
    ("folders", "target", "message"),
    [
        ({"x/a": 5, "x/b": 5}, "x", "the only domain"),
        ({"x/a": 5, "x/b": 5, "y/a": 4}, None, "'y' has too few images"),
        ({"x/a": 5, "y/b": 5}, "y", "one class"),
    ],
)
def test_what_cannot_be_split_is_explained(tmp_path, folders, target, message):
    write_tree(tmp_path, [f"{folder}/{n}.png" for folder, count in folders.items() for n in range(count)])
    with pytest.raises(UserError, match=message):
        split_index(build_index(tmp_path), target, 0, 0.2)
