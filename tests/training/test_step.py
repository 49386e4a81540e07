"""What makes the step fast: no read from the device, whole compiled graphs, and half precision."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.overrides import TorchFunctionMode

from fastdg.augment import OPERATIONS
from fastdg.augment.stages import Stage, run_dense, run_grouped
from fastdg.config.declared import BASELINES
from fastdg.data.loading.batches import Batch
from fastdg.engine.start_up import start_up
from fastdg.methods.ema import EMA
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import ALONE
from fastdg.runtime.transfer import upload_together
from tests.support.runs import SMALL_METHODS, gradients_seen, make_batch, make_trainer
from tests.support.weights import relative_error

CPU = torch.device("cpu")
RESNET = "model.name=test_resnet dcaug.domain_model=test_resnet model.dropout=0.1"
SFA = "sfa.warmup=1 sfa.update_every=2"
MIXSTYLE = "objective.name=mixstyle train.head_warmup=1"
EVERYTHING = f"method=teach_dcaug_sfa dcaug.reward=mixed_ema {RESNET} {SFA}"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def run_without_values(settings, precision):
    """Fake tensors have shapes but no values, so any read of one raises."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # its fused calls do not take fake tensors
        _, trainer = make_trainer(CPU, f"{settings} data.batch_per_domain=32", precision)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for number in (1, 2, 3):
            labels = torch.zeros(96, dtype=torch.int64)
            logged = trainer.train_step(
                Batch(number, torch.zeros(96, 3, 32, 32, dtype=torch.uint8), labels, labels, ALONE.shard(96))
            )
    return logged.metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        (EVERYTHING, "bf16"),
        *(
            (
                f"method={name} augment.jitter=0 mixstyle.p=1 irm.anneal=1 {SMALL_METHODS}"
                f" swad.enabled={name != 'metareg'}",
                "bf16",
            )
            for name in BASELINES
        ),
        (f"method=teach_dcaug_sfa {SFA} optim.name=sgd augment.policy=autoaugment augment.space=default", "fp16"),
    ],
)
def test_step_never_reads_the_device(settings, precision, monkeypatch):
    # Kornia reads its argument checks on the CPU alone. The next test runs its own code for other devices.
    monkeypatch.setattr("kornia.enhance.adjust._check_async", lambda holds, *_, **__: torch._assert_async(holds))
    assert run_without_values(settings, precision)["loss"].shape == ()


@pytest.mark.parametrize(
    "run", [run_grouped, lambda images, stage: run_dense(images, upload_together(stage.dense(), images.device))]
)
def test_no_operation_reads_or_leaves_the_images_device(run):
    class NoLiterals(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
                assert torch.is_tensor(args[-1]) and args[-1].is_meta, "on CUDA, this copy waits for the device"
            return result

    images = torch.empty(len(OPERATIONS), 3, 8, 8, dtype=torch.uint8, device="meta")
    with NoLiterals():
        assert run(images, Stage(OPERATIONS, list(OPERATIONS), np.ones(len(images)))).is_meta


def test_a_read_would_be_caught(monkeypatch):
    monkeypatch.setattr(EMA, "update", lambda self: self.model.head.bias.sum().item())
    with pytest.raises(DataDependentOutputException):
        run_without_values("method=teach_dcaug", "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("compiled", "objective"),
    [(False, "erm"), (True, "erm"), (True, "mixstyle"), *((False, name) for name in BASELINES)],
)
def test_step_never_synchronises_on_cuda(precision, compiled, objective):
    device = torch.device("cuda", 0)
    keys = f"objective.name={objective} model.backbones={2 if objective == 'mdsdi' else 1} {SMALL_METHODS}"
    _, trainer = make_trainer(device, f"{EVERYTHING} {keys} data.image_size=32", precision, compiled)
    batches = [make_batch(number, 32, device) for number in range(1, 13)]
    for batch in batches[:8]:
        trainer.train_step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.train_step(batch).metrics["loss"] for batch in batches[8:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [EVERYTHING, f"method=sfa_a model.name=test_vit augment.jitter=0 {SFA} {MIXSTYLE}"]
)
def test_each_part_compiles_whole_and_once(settings, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    _, eager = make_trainer(CPU, settings)
    monkeypatch.setattr(
        Runtime, "compile", lambda _, f, way: torch.compile(f, fullgraph=True, dynamic=False, backend=counter)
    )
    _, compiled = make_trainer(CPU, settings, compiled=True)
    graphs = []
    for number in (1, 2, 3, 4):
        batch = make_batch(number, 32, CPU)
        assert compiled.train_step(batch).metrics["loss"].item() == pytest.approx(
            eager.train_step(batch).metrics["loss"].item(), rel=1e-4
        )
        graphs.append(counter.frame_count)
    assert graphs[0] >= 4 and len(set(graphs)) == 1


@pytest.mark.slow
def test_generated_code_trains_like_eager_code(device):
    settings = f"method=teach_dcaug_sfa {SFA} dcaug.lam=0.2 augment.jitter=0 augment.gray=0 augment.flip=0"
    _, eager = make_trainer(device, settings)
    _, compiled = make_trainer(device, settings, compiled=True, cuda_graphs=device.type == "cuda")
    start_up(compiled, range(1, 6))
    assert not compiled.runtime.ways.given_up
    assert len(compiled.graphs) == (3 if device.type == "cuda" else 0)
    for number in range(1, 6):
        batch = make_batch(number, 32, device)
        assert (compiled.views(batch)[1].float() - eager.views(batch)[1]).abs().max() <= 1
        assert compiled.train_step(batch).metrics["loss"].item() == pytest.approx(
            eager.train_step(batch).metrics["loss"].item(), rel=1e-2
        )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_half_precision_follows_fp32(precision, optimizer, device):
    settings = f"method=teach_dcaug dcaug.lam=0.1 optim.name={optimizer} optim.lr=1e-4"
    (_, full), (_, half) = make_trainer(device, settings), make_trainer(device, settings, precision)
    learner, dtypes = half.learners["label"], []
    learner.model.backbone.register_forward_hook(lambda _m, _i, features: dtypes.append(features.dtype))
    half.scaler = torch.amp.GradScaler(device.type, init_scale=256, enabled=half.scaler.is_enabled())
    batch, gradients = make_batch(1, 32, device), [gradients_seen(each.learners["label"]) for each in (half, full)]
    assert half.train_step(batch).metrics["loss"].item() == pytest.approx(
        full.train_step(batch).metrics["loss"].item(), rel=2e-2
    )
    assert dtypes == [{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]]
    assert half.scaler.is_enabled() == (precision == "fp16")
    assert relative_error(*gradients) < 0.3
    assert {p.dtype for p in (*learner.model.parameters(), *learner.teacher.model.parameters())} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_an_overflow_skips_the_update_and_lowers_the_scale(optimizer, device):
    _, trainer = make_trainer(device, f"method=erm optim.name={optimizer}", "fp16")
    trainer.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-32)
    model = trainer.learners["label"].model
    before = [p.detach().clone() for p in model.parameters()]
    trainer.train_step(make_batch(1, 32, device))
    assert relative_error(model.parameters(), before) == 0 and trainer.scaler.get_scale() == 256
    trainer.train_step(make_batch(2, 32, device))
    assert 0 < relative_error(model.parameters(), before) < 0.2


def test_scoring_takes_both_views_at_once_without_dropout():
    _, trainer = make_trainer(CPU, "method=dcaug_label model.dropout=0.5")
    calls = []

    for scorer in trainer.scorers.values():
        scorer.register_forward_hook(lambda _m, _i, logits: calls.append(len(logits)))
    trainer.train_step(batch := make_batch(1, 32, CPU))
    assert calls == [18, 18]
    assert all(torch.equal(scorer(batch.images), scorer(batch.images)) for scorer in trainer.scorers.values())


def test_while_the_teacher_is_a_copy_every_tie_goes_to_the_wider_view():
    _, trainer = make_trainer(CPU, "method=dcaug_label dcaug.lam=0.5")
    _, teacher = trainer.scorers.values()
    teacher.register_forward_hook(lambda _m, _i, logits: logits + 1e-6 * torch.randn_like(logits))  # another kernel
    fractions = [trainer.train_step(make_batch(number, 32, CPU)).metrics["wider_fraction"] for number in (1, 2, 3)]
    assert fractions[:2] == [1, 1] and fractions[2] < 1


def test_weights_are_channels_last_and_the_optimiser_fused():
    learner = make_trainer(CPU, "method=erm")[1].learners["label"]
    assert learner.model.backbone.blocks[1][0].weight.is_contiguous(memory_format=torch.channels_last)
    assert all(group["fused"] for group in learner.optimizer.param_groups)
