"""The CUDA path on the null GPU: that it runs, and what each step asks of the device. No value means anything here."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from bench.files import marked
from fastdg.config.presets import PRESETS
from tests.support.images import picture
from tests.support.networks import SHALLOW_RESNET, SHALLOW_VIT
from tests.support.runs import CHECKOUT, OWN_UPDATE, SMALL_METHODS, train
from tests.support.warm import warm_python

RUN = Path(__file__).with_name("run")
SMALL = "data.backend=torch data.batch_per_domain=4 data.holdout=0.05 train.steps=8 train.eval_every=8"
SMALL += f" sfa.warmup=3 sfa.update_every=2 teacher.decay=0.5 irm.anneal=1 {SMALL_METHODS}"
SMALL += " data.resident=false train.retrain=false"
SMALL += " l2a_ot.warmup=1"  # cuDNN waits while it tunes a new convolution, which must be over by step 3
RESNET = "model.name=test_resnet dcaug.domain_model=test_resnet model.dropout=0.1"
# A further trial, which compiles nothing. Its batch is a multiple of 16, on which Triton would specialise.
FURTHER = "data.batch_per_domain=8 data.sources=[pen,neon] data.target=poster seed=1 optim.lr=0.01 model.dropout=0"
FURTHER += " optim.weight_decay=0.01 dcaug.lam=0.3 sfa.sigma=2 sfa.gamma=2 irm.lam=3"
UNCAPTURED = ("mixstyle", "epi_fcr")
LAUNCHES = ("kernel_launches", "device_to_device", "memsets", "collectives")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not (torch.version.cuda or "").startswith("13") or not shutil.which("c++"),
        reason="the null GPU needs Linux, a C++ compiler and a CUDA 13 build of torch",
    ),
]


@pytest.fixture(scope="module", autouse=True)
def warm_starts_on_the_null_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with warm_python(RUN) as executable:
            patch.setattr(sys, "executable", executable)
            yield


def on_null_gpu(*arguments, devices=1, status=0, **variables):
    environment = os.environ | {"NULL_GPU_DEVICES": str(devices)} | variables
    command = [RUN, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == status, done.stderr[-3000:]
    return done


@pytest.fixture
def measure(digits, tmp_path):
    def measuring(runs, processes=1, **variables):
        """`runs` are the keys of each, by name. Gives the first rank's reports, by name."""
        commands = [f"demo data.root={digits} out={tmp_path}/{name} {SMALL} {keys}" for name, keys in runs.items()]
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", processes] * (processes > 1)
        on_null_gpu(
            *launcher,
            "-m",
            "tests.null_gpu.measure",
            tmp_path / "{rank}.json",
            *commands,
            devices=processes,
            **variables,
        )
        reports = dict(zip(runs, json.loads((tmp_path / "0.json").read_text()), strict=True))
        for name, report in reports.items():
            assert report["status"] == 0 and report["result"]["device"] == "cuda", name
            assert "WARNING" not in " ".join(report["messages"]), name
        return reports

    return measuring


def steady(report):
    """The most that any step takes, once the first two have made what is made once."""
    steps = list(report["steps"].values())[2:]
    most = {name: max(step[name] for step in steps) for name in steps[0]}
    return most | {"launches": max(sum(step[name] for name in LAUNCHES) for step in steps)}


def assert_captured(name, report):
    most, total = steady(report), report["total"]
    assert report["result"]["cuda_graphs"] and total["captured_launches"] > 20, name
    assert most["launches"] <= 10 and most["graph_launches"] == 1 and most["host_to_device"] == 1, (name, most)
    assert most["synchronizations"] == most["device_to_host"] == 0, (name, most)
    # A copy from the host would be replayed from memory that has been freed, and work on another stream never again.
    assert total["captured_transfers"] == total["escaped_capture"] == 0, (name, total)


def test_every_method_runs_eagerly_and_never_waits(measure):
    for name, report in measure({name: f"method={name} train.cuda_graphs=false" for name in PRESETS}).items():
        most = steady(report)
        assert most["synchronizations"] == most["device_to_host"] == most["graph_launches"] == 0, (name, most)
        budget = 3000 if name in OWN_UPDATE else 1200  # those make several passes, some through several networks
        assert 50 < most["launches"] <= budget and most["host_to_device"] <= 24, (name, most)


def test_every_method_is_captured_by_default_or_says_why_not(measure):
    for name, report in measure({name: f"method={name}" for name in PRESETS}).items():
        if name not in UNCAPTURED:
            assert_captured(name, report)
            continue
        assert not report["result"]["cuda_graphs"] and steady(report)["synchronizations"] == 0, name
        reason = f"the draws of {name} decide"
        assert f"INFO the step is not captured as a CUDA graph: {reason}" in " ".join(report["messages"])


def test_combinations_are_captured(measure):
    runs = {
        "scheduled": "optim.schedule=cosine optim.warmup=2 train.head_warmup=2 optim.name=adamw",
        "fp16": "train.precision=fp16 optim.name=sgd",
        "fp32": "train.precision=fp32",
        "in-parts": "train.micro_batch=5 dcaug.per_sample=false sfa.covariance_of=noisy",
        "live-bn": f"{RESNET} model.freeze_bn=false dcaug.reward=mixed_ema",
        "two-steps": "method=sagnet train.precision=fp16",
        "mean": f"method=erm++ {RESNET} train.head_warmup=2 erm_plus_plus.average_from=4",
        "vit": "model.name=test_vit objective.name=coral",
        "adapters": "model.name=test_vit model.tune=lora:2 optim.layer_decay=0.8 miro.enabled=true",
        "frozen-stages": f"{RESNET} model.tune=last:2 sam.kind=sagm train.precision=fp16",
        "probe": "model.tune=head probe.enabled=true wise.enabled=true",
        "views": "model.name=test_vit model.tune=last:2 probe.enabled=true probe.views=2",
        "padded": "data.image_size=[24,40] data.fit=pad data.balance=classes",
        "multilabel": "data.multilabel=true sfa.adaptive=false",
    }
    reports = measure(runs)
    for name, report in reports.items():
        assert_captured(name, report)
    assert reports["scheduled"]["phases"] == 4


def test_the_main_methods_are_compiled_and_captured_with_both_kernels_and_fused_scoring(measure):
    methods = ("erm", "dcaug_label", "dcaug_domain", "sfa_a", "teach_dcaug_sfa", "irm", "mixstyle")
    keys = f"{RESNET.replace('test_resnet', SHALLOW_RESNET)} sfa.layer=layer1 mixstyle.layers=[act1,layer1]"
    runs = {name: f"method={name} train.compile=auto {keys}" for name in methods}
    further = {f"{name}-again": f"{runs[name]} {FURTHER}" for name in ("dcaug_domain", "teach_dcaug_sfa", "irm")}
    reports = measure(runs | further)
    assert reports["erm"]["compiled"] and not any(reports[name]["compiled"] for name in further)
    assert all(report["result"]["compiled"] for report in reports.values())
    assert steady(reports.pop("mixstyle"))["launches"] <= 290
    for name, report in reports.items():
        assert_captured(name, report)
        assert bool(report["in_graph"].get("select_triton")) == ("dcaug" in name)
        assert bool(report["in_graph"].get("add_noise_triton")) == ("sfa" in name)
        assert report["in_graph"]["cudnn_convolution_add_relu"] and not report["result"]["given_up"]
    fused = {name: report["in_graph"]["cudnn_convolution_add_relu"] for name, report in reports.items()}
    assert fused["dcaug_label"] == 3 * fused["erm"]  # the student and the teacher score, and then the student trains
    ways = {"label scoring": "fused", "training passes": "fused", "sources": "decoded"}
    assert reports["dcaug_label"]["result"]["ways"] == ways
    assert reports["teach_dcaug_sfa"]["result"]["kernels"] == dict.fromkeys(["select", "noise", "resize"], "triton")


def test_fast_scoring_is_fp8_for_a_transformer(measure):
    keys = f"method=dcaug_label dcaug.scoring=fast model.name={SHALLOW_VIT} train.compile=auto augment.jitter=0"
    report, further = measure({"vit": keys, "again": f"{keys} {FURTHER}"}).values()
    assert_captured("vit", report)
    assert report["result"]["scoring"] == further["result"]["scoring"] == ["fp8", "fp8"] and not further["compiled"]


def test_a_worker_leaves_the_gpu_as_its_first_run_did(digits, tmp_path):
    script = """
import sys, torch
from fastdg.common.kept import keeping
from tests.support.runs import train_as_worker
with keeping():
    for size, target in ((4, "pen"), (9, "neon"), (2, "poster")):
        keys = f"{sys.argv[3]} data.batch_per_domain={size} data.target={target}"
        result = train_as_worker(sys.argv[1], f"{sys.argv[2]}/{size}", keys)
        assert result["resident"] and result["cuda_graphs"]
        print(torch.cuda.memory_allocated())
"""
    keys = "method=dcaug_label data.backend=torch train.device=cuda train.steps=2 train.compile=false"
    first, *further = on_null_gpu("-c", script, digits, tmp_path, keys).stdout.split()
    assert further == [first, first]


def test_two_gpus_exchange_inside_the_graph(measure):
    (report,) = measure({"two": f"{RESNET} model.freeze_bn=false"}, processes=2).values()
    assert_captured("two", report)
    assert report["result"]["world_size"] == 2 and report["total"]["captured_collectives"] > 3 * report["phases"]
    assert steady(report)["collectives"] == 0


def test_a_run_resumes_captured(measure, tmp_path):
    measure({"run": "train.steps=4 train.eval_every=12"})
    (report,) = measure({"run": "train.steps=12 train.eval_every=12"}).values()
    assert_captured("run", report)
    assert list(report["steps"]) == [str(step) for step in range(5, 12)] and report["phases"] == 2


def test_a_domainbed_class_goes_on_from_the_cpu(digits, tmp_path):
    script = """
import sys
from fastdg.cli import main
sys.path.append("tests/adapter/checkout")
for steps, device in ((2, "cpu"), (3, "cuda"), (4, "cuda")):
    assert main([*sys.argv[1:], f"train.steps={steps}", f"train.device={device}"]) == 0
"""
    keys = f"data.root={digits} out={tmp_path} data.backend=torch data.image_size=16 method=domainbed:Restless"
    assert on_null_gpu("-c", script, "train", "demo", *keys.split()).stderr.count("resuming") == 2
    assert json.loads((tmp_path / "result.json").read_text())["device"] == "cuda"


def test_the_torch_loader_adds_few_launches_and_no_wait_of_the_trainers(measure, tmp_path):
    for number in range(96):  # every EXIF orientation, and files that Pillow has to read among them
        exif = Image.Exif()
        exif[0x0112] = number % 8 + 1
        file = tmp_path / f"data/{number % 3}/{number // 48}/{number}.{'png' if number % 7 == 0 else 'jpg'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        picture(number, 40 + number, 50).save(file, exif=exif)
    keys = f"method=erm data.root={tmp_path}/data data.target=null data.batch_per_domain=50 augment.crop=true"
    (report,) = measure({"run": keys}).values()
    loader = report["loader"]
    assert 3 < sum(loader[name] for name in LAUNCHES) <= 30 and loader["main_thread_synchronizations"] == 0
    assert report["decoded_on"] == ["its own stream"]
    assert report["result"]["decoded_on"] == {"gpu": 82, "cpu": 14}


def test_resident_sources_add_one_launch_and_one_upload_to_the_whole_step(measure):
    reports = measure({"kept": "data.resident=auto augment.crop=true", "decoded": "augment.crop=true"})
    kept, decoded = (steady(report) for report in reports.values())
    assert [report["result"]["resident"] for report in reports.values()] == [True, False]
    assert kept["launches"] == decoded["launches"] + 1 <= 10 and kept["graph_launches"] == 1
    assert kept["host_to_device"] == 2 and kept["synchronizations"] == kept["device_to_host"] == 0


def test_photos_of_12_megapixels_train_and_evaluate_on_a_12_gb_card(measure, tmp_path):
    picture(0, 400, 300).resize((4000, 3000)).save(file := io.BytesIO(), "JPEG", quality=30)
    for number in range(400):  # one batch of the target would be 4.6 GB, and the sources 7 GB
        (path := tmp_path / f"data/{number % 2}/{number // 2 % 2}/{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(marked(file.getvalue(), str(number)))
    keys = f"method=erm data.root={tmp_path}/data data.target=0 data.batch_per_domain=64 data.resident=auto"
    (report,) = measure({"run": f"{keys} train.steps=3"}, NULL_GPU_GB="12").values()
    assert not report["result"]["resident"] and report["result"]["decoded_on"]["cpu"] == 0
    assert 12e6 * 3 < report["peak"] < 0.5e9


def test_the_faster_way_to_score_is_kept_when_the_run_resumes(digits, tmp_path):
    script = """
import sys, torch
from itertools import cycle
from fastdg.cli import main
from fastdg.runtime import ways
for steps, seconds in ((2, cycle([2, 1])), (4, cycle([1, 2]))):  # of the fused way and the plain one
    ways.device_seconds = lambda *given: next(seconds)
    assert main([*sys.argv[1:], f"train.steps={steps}"]) == 0
"""
    keys = f"data.root={digits} out={tmp_path} {SMALL} method=dcaug_label data.resident=auto"
    assert on_null_gpu("-c", script, "train", "demo", *keys.split()).stderr.count("plain scoring") == 2
    assert json.loads((tmp_path / "result.json").read_text())["ways"] == {
        "label scoring": "plain",
        "sources": "resident",
    }


def test_idle_blocks_are_spare_and_jobs_that_share_a_gpu_divide_it():
    script = """
import os, torch
from fastdg.runtime.memory import spare_memory, working_memory
gpu, GB = torch.device("cuda", 0), 2**30
def take(count): return torch.empty(count * GB, dtype=torch.uint8, device=gpu)
held = take(2)
for_step = working_memory(lambda: take(6), gpu)  # its block is idle afterwards
print(for_step / GB, spare_memory(gpu, 1) / GB, spare_memory(gpu, 0.5, for_step) / GB)
take(6)
settled = take(1)  # in the idle block, which torch can now not give back
print(spare_memory(gpu, 1) / GB)
del settled
os.environ["FASTDG_JOBS_PER_GPU"] = "2"
print(spare_memory(gpu, 1) / GB)
"""
    assert list(map(float, on_null_gpu("-c", script, NULL_GPU_GB="12").stdout.split())) == [6, 10, 2, 9, 4]


def test_spoiling_fills_the_idle_blocks_and_takes_no_more_memory():
    script = """
import torch
from fastdg.runtime.checks import spoil_free_memory
blocks = [torch.empty(size << 24, dtype=torch.uint8, device="cuda") for size in (1, 5, 3, 2)]
del blocks[1:3]
torch.cuda.reset_peak_memory_stats()
spoil_free_memory(torch.device("cuda", 0))
for count in (torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved, torch.cuda.memory_allocated):
    print(count() >> 24)
"""
    assert on_null_gpu("-c", script).stdout.split() == ["11", "11", "3"]


def test_the_benchmark_counts_a_compiled_functions_arithmetic_and_traffic():
    script = """
import torch
from bench.traffic import Counter
a, b = (torch.empty(shape, device="cuda") for shape in ((64, 32), (32, 16)))
work, counter = torch.compile(lambda a, b: (a.exp().sin() + 1).cos() @ b), Counter()
work(a, b)
with counter.with_generated_kernels(), counter:
    work(a, b)
print(*list(vars(counter.counts["other"]).values())[:3])
"""
    moved = 4 * (2 * 64 * 32 + 64 * 32 + 32 * 16 + 64 * 16)  # one generated kernel, and the product
    assert list(map(float, on_null_gpu("-c", script).stdout.split())) == [2, 2 * 64 * 32 * 16, moved]


def test_a_driver_that_is_too_old_stops_a_run_and_says_what_to_install(digits, tmp_path):
    command = "-m", "fastdg.train", "demo", f"data.root={digits}", f"out={tmp_path}/run", "train.steps=1"
    message = on_null_gpu(*command, status=2, NULL_GPU_DRIVER="12040").stderr
    assert "only CUDA 12.4" in message and "driver 580 or later" in message and len(message.splitlines()) == 1
    assert not (tmp_path / "run").exists()
    assert "runs on the CPU" in on_null_gpu(*command, "data.backend=torch", devices=0, NULL_GPU_DRIVER="12040").stderr


def test_auto_plans_from_the_captured_step_and_the_gpus_own_loader(digits):
    script = """
import sys, time
from fastdg.config import load_config
from fastdg.data.index.building import build_index
from fastdg.data.loading.loader import Loader
from fastdg.data.split import split_index
from fastdg.runtime.ranks import ALONE
from fastdg.recipe.auto import timing
from tests.null_gpu.counts import counts
open_whole, opened = Loader.open_whole, []
Loader.open_whole = lambda *given: opened.append(time.sleep(0.2)) or open_whole(*given)
timing.LEAST_SECONDS = 0.1
for resident in ("false", "auto"):
    config = load_config("demo", [*sys.argv[1:], f"data.resident={resident}"])
    index = build_index(config.data.root, config.data)
    costs = timing.measure_costs(config, index, split_index(index, config.data, 0), ALONE)
    print(len(opened), costs.once, counts()["graph_launches"])
"""
    keys = f"data.root={digits} data.sources=[pen,poster] data.backend=torch data.batch_per_domain=2 data.threads=1"
    decoding, resident = (line.split() for line in on_null_gpu("-c", script, *keys.split()).stdout.splitlines())
    # Pillow is made to take 0.2 s for each of the 160 sources. Only keeping them on the device goes through it.
    assert int(decoding[0]) == 0 and int(decoding[2]) > 4 and float(resident[1]) > 160 * 0.2


def test_the_doctor_finds_that_no_value_is_right_here():
    script = "from fastdg import doctor; doctor.PARTS = {'device': 1, 'decoders': 1}; from fastdg.cli import main; "
    lines = on_null_gpu("-c", script + "raise SystemExit(main(['doctor']))", status=1).stdout.splitlines()
    found = {line[8:41].strip(): (line[:8].strip(), line[43:]) for line in lines[1:]}
    assert found["driver"][0] == "ok" and "H100" in found["driver"][1] and found["DALI"][0] == "off"
    assert {found[name][0] for name in ("precision, bf16", "attention", "kernel, noise", "resident images")} == {
        "wrong"
    }
    assert found["decoder, JPEG 4:2:0"][1].startswith("nvJPEG on the GPU")
    assert found["decoder, PNG"][1].startswith("Pillow on the CPU")


def test_without_overrides_every_fallback_is_named(digits, tmp_path):
    """DALI cannot start on the null GPU, and the noise kernel's check fails on its values."""
    pytest.importorskip("nvidia.dali")
    keys = f"data.root={digits} out={tmp_path} {SMALL} data.backend=auto dcaug.scoring=fast"
    messages = on_null_gpu("-m", "fastdg.train", "demo", *keys.split()).stderr
    assert messages.count("DALI cannot build its pipeline") == 1 and "check_noise failed" in messages
    assert "dcaug.scoring=fast scores digits_cnn exactly" in messages and "Traceback" not in messages
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["backend"], result["kernels"]["noise"], result["scoring"]) == ("torch", "torch", ["fused"] * 2)


@pytest.mark.parametrize("fault", ["torch.cuda.synchronize()", "teacher.model.head.bias.sum().item()"])
def test_training_goes_on_after_cuda_has_refused_a_capture(digits, tmp_path, fault):
    script = f"""
import sys, torch
from fastdg.cli import main
from fastdg.methods.ema import EMA
EMA.update = lambda teacher: {fault}
assert main(sys.argv[1:]) == 0
assert not torch.backends.cudnn.allow_tf32 and not torch.cuda.is_current_stream_capturing()
torch.cuda.empty_cache()
"""
    keys = f"data.root={digits} out={tmp_path} {SMALL} train.precision=fp16"
    assert "going on without a CUDA graph" in on_null_gpu("-c", script, "train", "demo", *keys.split()).stderr
    assert json.loads((tmp_path / "result.json").read_text())["cuda_graphs"] is False


@pytest.mark.parametrize("keys", ["", "data.multilabel=true data.image_size=[24,40] data.fit=pad"])
def test_a_trained_model_is_used_on_the_gpu(digits, tmp_path, keys):
    """T3A looks a class up by a number from the device, so it needs a real one."""
    run, images = tmp_path / "run", digits / "collage"
    train(digits, run, f"method=erm model.name=test_resnet model.freeze_bn=false data.backend=torch {keys}")
    commands = [
        f"evaluate {run} --html {tmp_path}/page.html",
        f"calibrate {run} --out {tmp_path}/calibrated",
        f"explain {run} {images}/0 --class 3 --out {tmp_path}/maps.png",
        f"adapt {run} {images} --method {'bn' if keys else 'tent'} --precision fp16 --out {tmp_path}/adapted",
        f"predict {run} {images} {digits}/pen --calibrated --novelty --embed {tmp_path}/features.npy",
        f"audit {run} {images} --out {tmp_path}/audit",
    ]
    if not keys:
        rows = [
            f"{file},0,{purpose}" for file, purpose in zip(images.glob("0/*"), ["teach", "measure"] * 5, strict=True)
        ]
        (tmp_path / "labels.csv").write_text("\n".join(["path,label,purpose", *rows]))
        commands.append(f"adapt {run} --labels {tmp_path}/labels.csv --out {tmp_path}/taught")
    script = """
import sys, torch
from fastdg.cli import main
from fastdg.model import adapt
adapt._refuse_collapse = lambda *counts: None  # here every image has the same logits
for command in sys.argv[1:]:
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    assert main(command.split()) == 0, command
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before, command

import fastdg
model, images = fastdg.load(sys.argv[1].split()[1], "cuda"), torch.rand(5, 3, 24, 40, device="cuda")
assert len(model.predict(images)) == len(model.embed(images)) == len(model(images)) == 5
assert model.evaluate().images == 80
for device, seeks_gpu in (("auto", True), ("cpu", False)):
    on_host = fastdg.load(model.run, device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.inference_mode():
        assert len(on_host.predict(torch.rand(5, 3, 9, 9))) == 5 and on_host.evaluate().images == 80
    assert (torch.cuda.memory_stats()["allocation.all.allocated"] > before) == seeks_gpu and on_host.head.weight.is_cpu
with torch.no_grad(), torch.cuda.graph(torch.cuda.CUDAGraph()):  # which refuses to wait for the device
    model(images)
"""
    on_null_gpu("-c", script, *commands)


def test_a_student_is_captured(measure, digits, tmp_path):
    train(digits, tmp_path / "teacher", "method=erm data.backend=torch")
    keys = f"method=trivial_wider distill.teacher={tmp_path}/teacher distill.unlabelled=[{digits}/collage/0]"
    report = measure({"student": f"{keys} distill.answers=400 data.sampling=images"})["student"]
    assert report["result"]["cuda_graphs"] and steady(report)["graph_launches"] == 1
