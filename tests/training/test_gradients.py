"""How the ranks share a batch and exchange gradients. test_ranks.py shows that the result is the same."""

import numpy as np
import pytest
import timm
import torch
import torch.distributed as dist

from fastdg.runtime.device import Runtime
from fastdg.runtime.gradients import halving
from fastdg.runtime.ranks import Ranks
from tests.support.runs import make_batch, make_trainer


@pytest.mark.parametrize(("domains", "per_domain", "count"), [(5, 32, 8), (3, 32, 5), (3, 3, 2)])
def test_every_rank_decodes_as_many_files_of_each_domain(domains, per_domain, count):
    domain = np.arange(domains).repeat(per_domain)
    shards = [Ranks(number, count).shard(len(domain)) for number in range(count)]
    files = np.array([np.bincount(domain[shard.rows], minlength=domains) for shard in shards])
    assert np.ptp(files, axis=0).max() <= 1 and (files.sum(axis=0) == per_domain).all()
    assert files.sum(axis=1).tolist() == list(map(len, shards))


def test_a_resnet_50s_last_bucket_is_under_2_percent():
    with torch.device("meta"):
        buckets = halving(list(timm.create_model("resnet50").parameters())[::-1])
    sizes = [sum(map(torch.numel, bucket)) for bucket in buckets]
    assert len(sizes) <= 8 and sizes[-1] < 0.02 * sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["erm", "jigen"])
def test_a_compiled_backbones_exchange_begins_before_its_backward_pass_ends(monkeypatch, method):
    """One rank of two, whose exchanges are noted and not made."""
    torch.compiler.reset()
    events = []

    def backend(graph, example):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, example)

        def noting(*inputs):
            outputs = compiled(*inputs)
            if outputs[0].grad_fn:
                outputs[0].grad_fn.register_hook(lambda *_: events.append("backward"))
            return outputs

        return noting

    monkeypatch.setattr(Runtime, "compile", lambda _, function, way: torch.compile(function, backend=backend))
    monkeypatch.setattr(dist, "broadcast", lambda *_, **__: None)
    monkeypatch.setattr(
        dist, "all_reduce", lambda values, **options: events.extend([len(values)] * len(options.keys() & {"async_op"}))
    )
    keys = f"method={method} model.name=resnet10t augment.jitter=0 augment.gray=0 augment.flip=0"
    _, trainer = make_trainer(torch.device("cpu"), keys, compiled=True, ranks=Ranks(0, 2))
    trainer.train_step(make_batch(1, 32, torch.device("cpu"), Ranks(0, 2)))
    last_piece = max(place for place, event in enumerate(events) if event == "backward")
    before, after = (
        sum(event for event in part if event != "backward") for part in (events[:last_piece], events[last_piece:])
    )
    assert events.count("backward") == 4 and before > 10 * after > 0
