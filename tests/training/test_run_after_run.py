"""A process that takes run after run starts each one sooner, and gives what a new process gives."""

import logging
import shutil
import weakref

import psutil
import pytest
import torch
from PIL import Image, ImageOps
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from fastdg.augment import OPERATIONS
from fastdg.common.kept import keeping
from fastdg.data.loading import kept_images
from fastdg.data.loading.loader import Loader
from fastdg.engine.trainer import Trainer
from fastdg.runtime import memory
from fastdg.runtime.compiling import FEWEST_ROWS, compiled_or
from fastdg.runtime.ways import Ways
from tests.support.jobs import last_state
from tests.support.networks import SHALLOW_VIT
from tests.support.runs import outcome_of, python, short_run, train_as_worker

pytestmark = pytest.mark.slow

SMALL = "data.image_size=16 train.steps=2 train.retrain=false augment.jitter=0 augment.gray=0"
KEPT = f"{SMALL} method=erm data.resident=true"
TRIALS = {
    "first": "data.batch_per_domain=6 model.dropout=0.5 data.resident=true",
    "second": "data.batch_per_domain=11 seed=1 data.target=pen optim.lr=0.01 dcaug.lam=0.2 data.resident=true",
}


def assert_same_run(ours, theirs):
    assert outcome_of(ours) == outcome_of(theirs)
    torch.testing.assert_close(last_state(ours), last_state(theirs), atol=0, rtol=0)


@pytest.mark.usefixtures("warm_starts")
@pytest.mark.parametrize("way", ["method=teach_dcaug_sfa", "method=sfa_a augment.flip=0.5 train.compile=true"])
def test_runs_in_either_order_give_what_they_give_alone(way, digits, tmp_path):
    keys = {name: f"{SMALL} {way} {own}" for name, own in TRIALS.items()}
    for name in keys:
        python("-m", "fastdg.train", *short_run(digits, tmp_path / name), *keys[name].split(), check=True)
    for order in (list(keys), list(keys)[::-1]):
        torch.compiler.reset()
        with keeping():
            for name in order:
                traced, out = counters["frames"]["total"], tmp_path / f"{name}, with {order[0]} before the other"
                assert not train_as_worker(digits, out, keys[name])["given_up"]
                assert_same_run(out, tmp_path / name)
        assert counters["frames"]["total"] == traced


@pytest.mark.parametrize("way", ["train.micro_batch=8", "model.tune=last:1"])
def test_a_step_in_parts_is_not_compiled_again_either(way, digits, tmp_path, monkeypatch):
    compile, traced = torch.compile, [counters["frames"]["total"]]
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="aot_eager", dynamic=False))
    monkeypatch.setitem(FEWEST_ROWS, "cpu", FEWEST_ROWS["cuda"])
    keys = f"method=teach_dcaug model.name={SHALLOW_VIT} train.steps=2 train.compile=true augment.jitter=0 {way}"
    keys += f" augment.exclude=[{','.join(name for name in OPERATIONS if name != 'Solarize')}]"
    torch.compiler.reset()
    with keeping():
        for number, own in enumerate(["data.batch_per_domain=6", "data.batch_per_domain=11 model.dropout=0.5"]):
            assert not train_as_worker(digits, tmp_path / str(number), f"{keys} {own}")["given_up"]
            traced.append(counters["frames"]["total"])
    assert traced[0] < traced[1] == traced[2]


def test_the_generated_code_does_not_depend_on_the_first_batch():
    def code_after(rows):
        torch.compiler.reset()
        compiled = compiled_or(lambda x: x.sum(dim=1), None, "a sum", Ways(), fx_graph_cache=False)
        (code,) = run_and_get_code(compiled, torch.ones(rows, 16))[1]
        return code[code.index("async_compile.cpp") : code.index("def call")]

    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # a large batch would be spread over them, and a small one not
    try:
        assert code_after(16) == code_after(20_000)
    finally:
        torch.set_num_threads(threads)


def test_views_share_their_code_and_what_needs_its_size_gets_its_own(monkeypatch, caplog):
    compile, ways, values = torch.compile, Ways(), torch.rand(90, 3)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="aot_eager", dynamic=False))
    monkeypatch.setattr(logging.getLogger("fastdg"), "propagate", True)
    caplog.set_level(logging.INFO, "fastdg")
    doubled, traced = compiled_or(lambda x: 2 * x, None, "doubling", ways), counters["frames"]["total"]
    for part in (values, *values.split([17, 32, 41])):
        assert torch.equal(doubled(part), 2 * part)
    assert counters["frames"]["total"] == traced + 1 and not caplog.text

    in_pairs = compiled_or(lambda x: x.view(45, 6).sum(dim=1), None, "pairing", ways)
    torch.testing.assert_close(in_pairs(values), values.view(45, 6).sum(dim=1))
    assert "batches of 90 need code of their own for pairing" in caplog.text and not ways.given_up


@pytest.fixture
def decoded(monkeypatch):
    """The files that Pillow is asked for. With DALI for evaluation, those are resident sources."""
    pytest.importorskip("nvidia.dali")
    paths, open_whole = [], Loader.open_whole

    def noted(loader, row):
        paths.append(loader.index.path(row))
        return open_whole(loader, row)

    monkeypatch.setattr(Loader, "open_whole", noted)
    monkeypatch.setattr(kept_images, "host_has_room", lambda: True)
    return paths


def test_a_file_is_decoded_once_while_it_is_read_in_the_same_way(decoded, digits, tmp_path, monkeypatch):
    with keeping():
        for number, keys in enumerate(["", "seed=1", "data.target=pen data.image_size=24"]):
            train_as_worker(digits, tmp_path / str(number), f"{KEPT} {keys}")
        assert 300 < len(decoded) == len(set(decoded))
        decoded.clear()
        monkeypatch.setattr(kept_images, "host_has_room", lambda: False)
        for name in ("plain", "without room"):
            train_as_worker(digits, tmp_path / name, f"{KEPT} data.pixels=plain")
    assert len(decoded) == 2 * len(set(decoded)) == 2 * 240


def test_changed_and_bad_files_count_as_they_do_alone(decoded, digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    for file in sorted(root.glob("[np]*/3/*.png"))[:4]:  # its header and its end stay sound
        data = file.read_bytes()
        file.write_bytes(data[:60] + bytes(40) + data[100:])
    with keeping():
        train_as_worker(root, tmp_path / "before", KEPT)
        for file in root.glob("pen/*/*"):
            ImageOps.invert(Image.open(file)).save(file)
        assert train_as_worker(root, tmp_path / "after", KEPT)["skipped_files"]
    train_as_worker(root, tmp_path / "alone", KEPT)
    assert_same_run(tmp_path / "after", tmp_path / "alone")
    assert len({(tmp_path / name / "skipped.jsonl").read_text() for name in ("after", "alone")}) == 1


def test_a_run_leaves_no_model_thread_or_open_file(backend, digits, tmp_path, monkeypatch):
    models, fit, process, held = [], Trainer.fit, psutil.Process(), []

    def noted(trainer, *given):
        models.append(weakref.ref(trainer.learners["label"].model.head.weight))
        fit(trainer, *given)

    monkeypatch.setattr(Trainer, "fit", noted)
    with keeping():
        for seed in range(3):
            train_as_worker(digits, tmp_path / str(seed), f"{SMALL} data.backend={backend} seed={seed}")
            held.append((process.num_threads(), process.num_fds()))
    assert [model() for model in models] == [None] * 3
    assert all(last <= first for first, last in zip(held[0], held[-1], strict=True))


@pytest.mark.parametrize(
    ("line", "folder", "limit", "use"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_schedulers_limit_on_memory_is_seen(line, folder, limit, use, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUPS", own := tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Host", (), {"total": 100, "available": 90}))
    own.write_text(f"1:cpu:/\n{line}\n")
    for group, most in ((tmp_path / folder, "1000"), (tmp_path / folder / "step", "max")):
        group.mkdir(parents=True)
        (group / limit).write_text(f"{most}\n")
    for used, has_room in ((400, True), (600, False)):
        for group in (folder, f"{folder}/step"):
            (tmp_path / group / "memory.stat").write_text(f"{use} {used}\nfile 500\n")
        assert memory.host_has_room() == has_room
