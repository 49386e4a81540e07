"""`predict`, `embed` and `evaluate` of a loaded model, against Pillow and the module's own forward pass."""

import copy
import io
import json
import shutil
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fastdg
from fastdg.common.errors import TrainingError, UserError
from fastdg.config.schema import DataConfig, ModelConfig
from fastdg.data.in_memory import images as in_memory
from fastdg.data.loading.stream import Stream
from fastdg.models.classifier import Classifier
from fastdg.run.model_file import serialize_model
from tests.support.images import picture
from tests.support.using import logits_of, predicted, printed, squashed
from tests.support.weights import roughen


@pytest.fixture(scope="module")
def model(trained):
    return fastdg.load(trained[1], "cpu")


@pytest.fixture(scope="module")
def files(trained):
    return sorted((trained[0] / "collage").rglob("*.png"))[::5]


@pytest.fixture(scope="module")
def pixels(files):
    return np.stack([Image.open(file) for file in files])


@pytest.fixture(scope="module")
def expected(trained, files):
    return logits_of(trained[1], files).softmax(dim=1).numpy()


def untrained(folder, name="digits_cnn", reading="viewer", training=None, **attributes):
    model = roughen(Classifier(ModelConfig(name, pretrained=False), ["0", "1", "2"], 32))
    vars(model).update(attributes)
    (folder / "model.safetensors").write_bytes(serialize_model(model, 1, reading, training or {}))
    return fastdg.load(folder, "cpu")


def one_buffer(pixels):
    """As a camera's driver gives its frames."""
    buffer = np.empty_like(pixels[0])
    for each in pixels:
        buffer[:] = each
        yield buffer


def as_tensor(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


FORMS = {
    "paths": lambda files, pixels: files,
    "a column": lambda files, pixels: pd.Series(map(str, files), index=range(len(files), 0, -1)),
    "a DataFrame": lambda files, pixels: pd.DataFrame({"label": "x", "path": files}),
    "an array of paths": lambda files, pixels: np.array(list(map(str, files))),
    "PIL": lambda files, pixels: map(Image.open, files),
    "bytes": lambda files, pixels: [file.read_bytes() for file in files],
    "uploads": lambda files, pixels: [io.BytesIO(file.read_bytes()) for file in files],
    "RGBA": lambda files, pixels: [Image.open(file).convert("RGBA") for file in files],
    "NHWC": lambda files, pixels: pixels,
    "NCHW": lambda files, pixels: as_tensor(pixels),
    "0 to 1": lambda files, pixels: (as_tensor(pixels) / 255).requires_grad_(),
    "0 to 255": lambda files, pixels: pixels.astype(np.float32),
    "int64": lambda files, pixels: as_tensor(pixels).long(),
    "16 bits": lambda files, pixels: pixels.astype(np.uint16) * 257,
    "mixed": lambda files, pixels: [files[0], pixels[1], str(files[2]), as_tensor(pixels)[3] / 255, *files[4:]],
    "one buffer": lambda files, pixels: one_buffer(pixels),
    "a Dataset": lambda files, pixels: TensorDataset(as_tensor(pixels), torch.zeros(len(pixels))),
    "a DataLoader": lambda files, pixels: DataLoader(TensorDataset(as_tensor(pixels), torch.zeros(len(pixels))), 4),
    "records": lambda files, pixels: [{"label": 1, "image": Image.open(file)} for file in files],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_answers_of_the_files(model, files, pixels, expected, form):
    found = model.predict(FORMS[form](files, pixels), batch_size=4)
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-5)
    np.testing.assert_allclose(found.confidences, expected.max(axis=1), atol=1e-5)
    assert found.labels == [model.classes[number] for number in expected.argmax(axis=1)] and len(set(found.labels)) == 3


def test_one_image_none_and_a_folder(model, trained, files, pixels, expected):
    upload = io.BytesIO(files[0].read_bytes())
    for one in (files[0], str(files[0]), Image.open(files[0]), pixels[0], as_tensor(pixels)[0], upload):
        np.testing.assert_allclose(model.predict(one).probabilities, expected[:1], atol=1e-5)
    assert model.predict([], novelty=True).probabilities.shape == (0, 3)
    assert model.embed([]).shape == (0, model.head.in_features)
    folder = trained[0] / "collage"
    assert model.predict(folder).paths[::5] == list(map(str, files))
    normalising = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    np.testing.assert_allclose(model.predict(ImageFolder(folder, normalising)).probabilities[::5], expected, atol=1e-5)


def test_features_of_grey_turned_and_animated_images_of_mixed_sizes(model, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(0, 70, 30).save(tmp_path / "turned.png", exif=turned)
    frames, greys = [picture(n) for n in (1, 2)], [picture(n, 20, 50).convert("L") for n in range(5)]
    frames[0].save(tmp_path / "film.png", save_all=True, append_images=frames[1:])
    found = [
        model.embed([Image.open(tmp_path / "turned.png"), greys[0], np.array(greys[1])[None]]),
        model.embed(np.stack(greys)),
        model.embed(ImageSequence.Iterator(Image.open(tmp_path / "film.png"))),
    ]
    for number, image in enumerate([picture(0, 70, 30).rotate(-90, expand=True), *greys[:2], *greys, *frames]):
        image.save(tmp_path / f"{number:02}.bmp")
    by_hand = model.features(squashed(sorted(tmp_path.glob("*.bmp")))).detach()
    np.testing.assert_allclose(np.concatenate(found), by_hand, atol=1e-4)


def test_a_file_that_cannot_be_read_keeps_its_row(model, files, expected, tmp_path, caplog):
    (tmp_path / "page.jpg").write_text("<html>")
    whole = files[0].read_bytes()
    (tmp_path / "garbled.png").write_bytes(whole[:60] + bytes(200) + whole[260:])  # its header is sound
    given = [tmp_path / "page.jpg", tmp_path / "gone.png", files[1], tmp_path / "garbled.png"] * 5
    found = model.predict(given, batch_size=1, reject_below=0)  # in more than one index
    assert found.paths == list(map(str, given)) and list(map(bool, found.errors)) == [True, True, False, True] * 5
    assert found.labels == [None, None, model.classes[expected[1].argmax()], None] * 5 and not found.rejected.any()
    np.testing.assert_allclose(found.probabilities[2::4], expected[[1] * 5], atol=1e-5)
    assert np.isnan(found.confidences).sum() == caplog.text.count("skipped") == 15
    assert np.isnan(model.embed(given[:4])).all(axis=1).tolist() == [True, True, False, True]
    with pytest.raises(UserError, match=r"gone\.png: No such file"):
        model.predict(tmp_path / "gone.png")


def test_a_stream_gives_pillows_images_in_either_loader(files, pixels, tmp_path, backend, device):
    picture(0, 90, 70).save(tmp_path / "a.jpg")
    (tmp_path / "page.jpg").write_text("<html>")
    given = [tmp_path / "a.jpg", tmp_path / "page.jpg", pixels[0]] * 12  # in more than one index
    batches = list(Stream(DataConfig(image_size=32, backend=backend), 0, device).batches(given, 2))
    assert [bool(error) for batch in batches for error in batch.errors] == [False, True, False] * 12
    found = torch.cat([batch.images for batch in batches]).cpu().view(12, 3, 3, 32, 32)[:, ::2]
    assert (found.float() - squashed([tmp_path / "a.jpg", files[0]])).abs().mean(dim=(2, 3, 4)).max() < 1


def test_the_command_gives_the_same_answers_though_it_folds_batch_norm(files, tmp_path, capsys):
    found = untrained(tmp_path, "test_resnet").predict(files)
    rows = predicted(capsys, tmp_path, *files, "--device", "cpu")
    assert [row["label"] for row in rows] == found.labels
    assert [float(row["confidence"]) for row in rows] == pytest.approx(found.confidences, abs=1e-4)


@pytest.mark.slow
def test_only_long_work_shows_its_progress(model, pixels, capsys):
    def slowly():
        yield from [pixels[0]] * 16
        time.sleep(2.1)
        yield pixels[0]

    assert len(model.predict(pixels)) and len(model.embed(slowly(), batch_size=1, progress=False)) == 17
    assert capsys.readouterr() == ("", "")
    assert len(model.predict(slowly(), batch_size=1)) == 17 and "predicting: 17 images" in capsys.readouterr().err


def test_an_error_leaves_no_thread_behind(files, tmp_path):
    model, before = untrained(tmp_path), set(threading.enumerate())
    model.backbone.blocks[-1][0].bias.data[:] = torch.inf
    with pytest.raises(TrainingError, match="not finite") as kept:  # as a notebook keeps it
        model.predict(files, batch_size=1)
    assert kept.tb and set(threading.enumerate()) <= before


def test_large_images_are_not_held_many_at_once(model, pixels, monkeypatch):
    monkeypatch.setattr(in_memory, "MOST_HELD", 2 * pixels[0].nbytes)
    images = iter(pixels)
    assert len(next(model.predict_batches(images))) == 2 and len(list(images)) == len(pixels) - 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda pixels: (pixels / 255 - 0.45) / 0.225, "normalised"),
        (lambda pixels: pixels / 127.5 - 1, "normalised"),
        (lambda pixels: pixels * np.nan, "NaN"),
        (lambda pixels: pixels.astype(np.uint16) * 16, "image 0 .* pixel_range"),
        (lambda pixels: pixels[0, :, :, :2], "shape"),
        (lambda pixels: np.tile(pixels[0], 2)[..., :5], "shape"),
        (lambda pixels: np.tile(pixels, 2), "shape"),
        (lambda pixels: [list(pixels[:2]), list(pixels[2:4])], "shape"),
        (lambda pixels: pixels[0].tolist(), "array"),
        (lambda pixels: "", "no image"),
        (lambda pixels: [pixels[0], None], "image 1 is None"),
        (lambda pixels: {"a": pixels, "b": pixels}, "column"),
        (lambda pixels: 7, "image 0 is 7"),
    ],
)
def test_what_would_be_misread_is_refused(model, pixels, spoil, message):
    with pytest.raises(UserError, match=message):
        model.predict(spoil(pixels))


def test_a_range_gives_deep_values_their_scale(model, pixels, expected, tmp_path):
    for values, scale in ((pixels.astype(np.uint16) * 16, (0, 4080)), (pixels / 127.5 - 1, (-1, 1))):
        np.testing.assert_allclose(model.predict(values, pixel_range=scale).probabilities, expected, atol=1e-5)
    assert model.pixel_range is None

    thermal = untrained(tmp_path, training={"keys": {"data.pixel_range": [20, 80]}, "dimmest": 200})
    np.testing.assert_allclose(thermal.embed(20 + pixels / 255 * 60), thermal.embed(pixels), atol=1e-5)
    with pytest.raises(UserError, match="nearly black"):
        thermal.embed(pixels / 255)
    with pytest.raises(UserError, match="plain"):
        untrained(tmp_path, reading="plain").embed(pixels[0, :, :, 0].astype(np.uint16) * 257)


def test_calling_the_module_refuses_another_scale(model, files):
    images = squashed(files)
    for wrong in (images.float(), (images / 255 - 0.45) / 0.225, images / 127.5 - 1, images.int() * 16):
        with pytest.raises(UserError, match="floats from 0 to 1"):
            model(wrong)
    for wrong in (images.numpy(), images[0], Image.open(files[0])):
        with pytest.raises(UserError, match=r"model\.predict"):
            model(wrong)
    torch.testing.assert_close(model(images.long()), model(images))
    assert model(1.2 * images / 255 - 0.1).shape == (len(files), 3)  # as after a sharp resize
    whole = torch.compile(model, backend="eager", fullgraph=True)  # it would stop at a read of the values
    torch.testing.assert_close(whole(images / 255), model(images))


def test_the_options(model, trained, files):
    shares, order = (logits_of(trained[1], files) / model.temperature).softmax(dim=1).sort(descending=True)
    threshold = float(shares[:, 0].median()) + 1e-4
    found = model.predict(files, calibrated=True, top=2, reject_below=threshold, novelty=True)
    assert found.rejected.tolist() == (shares[:, 0] < threshold).tolist() == [own is None for own in found.labels]
    assert [[name for name, _ in own] for own in found.top] == np.array(model.classes)[order[:, :2]].tolist()
    np.testing.assert_allclose([[share for _, share in own] for own in found.top], shares[:, :2], atol=1e-5)
    assert found.novelty.shape == (len(files),)
    for name, value in {"top": 4, "reject_below": 90, "batch_size": 0, "wanted_precision": 0.999, "topk": 2}.items():
        with pytest.raises(UserError, match=rf"(?<!-){name}"):
            model.predict(files, **{name: value})


def test_several_labels_that_are_numbers(files, tmp_path):
    model = untrained(tmp_path, training={"keys": {"data.integer_labels": True}}, multilabel=True)
    logits = model(squashed(files)).detach()
    model.thresholds = logits.mean(dim=0).tolist()
    found = model.predict([*files, tmp_path / "gone.png"])
    assert found.labels[-1] is None and len(set(map(len, found.labels[:-1]))) > 1
    for own, labels, confidences in zip(logits, found.labels, found.confidences, strict=False):
        assert labels == [n for n in own.argsort(descending=True).tolist() if own[n] >= model.thresholds[n]]
        assert confidences == pytest.approx(own[labels].sigmoid().tolist(), abs=1e-5)


def test_evaluate_gives_the_commands_json(model, trained, capsys):
    root, out, result = trained
    found = model.evaluate()
    assert capsys.readouterr().out == "" and found.accuracy == result["target_accuracy"]
    assert json.loads(json.dumps(found)) == json.loads(printed(capsys, "evaluate", out, "--json"))
    assert model.evaluate(root).sets == copy.deepcopy(found).sets and not hasattr(found, "acuracy")
    assert model.evaluate({"data.sources": ["collage"], "data.target": None}).by_domain.keys() == {"collage"}
    for keys in ({"data.image_size": 8}, {"train.device": "cpu"}, {"data.roott": "x"}):
        with pytest.raises(UserError, match=next(iter(keys))):
            model.evaluate(keys)


def test_evaluate_takes_data_in_memory(model, files, pixels, expected):
    guesses = [model.classes[number] for number in expected.argmax(axis=1)]
    labels = [*guesses[:-1], next(name for name in model.classes if name != guesses[-1])]
    found = model.evaluate({"images": pixels, "labels": labels})
    assert found.accuracy == pytest.approx(1 - 1 / len(files)) and found.images == len(files)
    assert [(each["row"], each["path"]) for each in found.mistakes] == [(len(files) - 1, None)]
    assert model.evaluate(pd.DataFrame({"path": files, "label": labels})).mistakes[0]["path"] == str(files[-1])


@pytest.mark.slow
def test_it_uses_its_current_weights_and_leaves_all_as_it_was(trained, files, tmp_path):
    def state(model):
        modules = [(type(module), module.training) for module in model.modules()]
        tensors = [(own.stride(), own.requires_grad, own.tolist()) for own in model.state_dict(keep_vars=True).values()]
        return modules, tensors, torch.get_rng_state().tolist(), torch.backends.cudnn.conv.fp32_precision

    for number, file in enumerate(files):
        (folder := tmp_path / "data" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"{number}.png")
    model = untrained(tmp_path, "test_resnet", training={"keys": {"data.image_size": 32, "data.backend": "torch"}})
    model.config.freeze_bn, model.head.bias.data[1] = False, 1e3
    before = state(model.train())
    fastdg.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with torch.inference_mode():
        assert model.predict(files).labels == ["1"] * len(files)
        assert model.evaluate(tmp_path / "data").by_class == {"all": {"0": 0, "1": 1, "2": 0}}
    assert state(model) == before
