"""For the tests of what is done with a trained model."""

import csv
import io
import json
import shutil

import torch
from PIL import Image

import fastdg
from fastdg.cli import main
from tests.support.images import as_batch

NAMES = {"red": "=1+1", "lime": "a,b <é>", "blue": "-1"}  # the classes of the fixture `trained`, by their tints


def as_new_files(source, folder):
    """The same pictures in other bytes, which a model without data.copies does not know again."""
    return shutil.copytree(source, folder, copy_function=lambda old, new: Image.open(old).save(new, compress_level=0))


def squashed(files, size=(32, 32)):
    return as_batch([Image.open(file).convert("RGB").resize(size, Image.BILINEAR) for file in files])


@torch.no_grad()
def logits_of(out, files):
    return fastdg.load(out)(squashed(files))


def by_hand(out, files):
    classes, scores = fastdg.load(out).classes, logits_of(out, files).softmax(dim=1)
    return [classes[number] for number in scores.argmax(dim=1)], scores.amax(dim=1).tolist()


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def refused(capsys, *arguments, status=2):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    return capsys.readouterr().err


def evaluated(capsys, *arguments):
    return json.loads(printed(capsys, "evaluate", *arguments, "--json"))["sets"]


def predicted(capsys, *arguments):
    return list(csv.DictReader(io.StringIO(printed(capsys, "predict", *arguments))))
