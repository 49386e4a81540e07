import re

import pytest

from fastdg.common.errors import UserError, suggest
from fastdg.config import load_config

METHODS = "erm irm coral mmd mmd_aae metareg mixup mixstyle dann cdann rsc sam swad wise dcaug_label teach_dcaug sfa_a"
NAMES = [*METHODS.split(), "groupdro", "laplace", "art_painting", "Real World", "resnet50", "resnet50.tv_in1k", "x"]


def guesses(message):
    return re.findall(r"'(.*?)'", "".join(re.findall(r"Did you mean .*?\?", message)))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((name, []) for name in ("vrex", "fish", "ARM", "mtl", "rdm", "ib_erm", "selfreg", "transfer", "y", "", "-")),
        ("corral", ["coral"]),
        ("emr", ["erm"]),
        ("GroupDRO", ["groupdro"]),
        ("group-dro", ["groupdro"]),
        ("real_world", ["Real World"]),
        ("dcaug_teach", ["teach_dcaug"]),
        ("dcaug", ["dcaug_label", "teach_dcaug"]),
        ("laplacian", ["laplace"]),
        ("art", ["art_painting"]),
        ("deep_coral", ["coral"]),
        ("resnet-50", ["resnet50"]),
        ("resnet50.tv_im1k", ["resnet50.tv_in1k"]),
    ],
)
def test_a_suggestion_is_sensible_or_there_is_none(name, meant):
    message = suggest(name, NAMES)
    assert guesses(message) == meant and (meant or f"The choices are: {', '.join(NAMES)}." == message)


def test_neither_one_choice_nor_many_bring_a_guess():
    assert suggest("photo", ["sketch"]) == "The only choice is 'sketch'."
    assert suggest("photo", map(str, range(1000))) == "It is like none of the 1,000 choices."


@pytest.mark.parametrize(
    ("key", "meant", "said"),
    [
        ("train.lr", ["optim.lr"], ""),
        ("optm.lr", ["optim.lr"], ""),
        ("trian.stpes", ["train.steps"], ""),
        ("data.batch", ["data.batch_per_domain"], ""),
        ("optim.decay", ["optim.weight_decay", "optim.layer_decay"], ""),
        ("data.name", [], "data.root"),
        ("train.epochs", [], "train.steps"),
        ("optim.foo", [], "optim.momentum"),
        ("optim", [], "optim.momentum"),
        ("gpus", [], "docs/config.md"),
    ],
)
def test_the_right_section_does_not_make_two_keys_alike(key, meant, said):
    with pytest.raises(UserError, match=said or None) as refusal:
        load_config("demo", [f"{key}=1"])
    assert guesses(str(refusal.value)) == meant
