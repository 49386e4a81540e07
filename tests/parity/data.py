"""fastdg's split, transforms and sampling against DomainBed's."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from scipy import stats
from sklearn.datasets import load_sample_images

from fastdg.augment.views import Views
from fastdg.config import load_config
from fastdg.data.index.building import build_index
from fastdg.data.loading.batches import training_batches
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests
from fastdg.data.loading.sampling import Sampler, random_boxes
from fastdg.data.split import split_index
from fastdg.runtime.device import Runtime
from fastdg.runtime.ranks import ALONE
from tests.parity import checkout, say

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def levels(normalised):
    return (255 * (normalised * STD + MEAN)).round()


def files(part):
    return sorted(part.underlying_dataset.samples[key][0] for key in part.keys)


def data(root):
    stubs = ["wilds", "wilds.datasets", "wilds.datasets.camelyon17_dataset", "wilds.datasets.fmow_dataset"]
    datasets, misc, loaders = checkout(root, "datasets", "lib.misc", "lib.fast_data_loader", stubs=stubs)
    photos, rng, cpu = load_sample_images().images, np.random.default_rng(0), torch.device("cpu")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{folder}/cache"):
        for domain in "abcd":
            for number in range(50):
                path = Path(folder, "data", domain, "xy"[number % 2], f"{number}.jpg")
                path.parent.mkdir(parents=True, exist_ok=True)
                image = Image.fromarray(photos[number % 2]).resize((300, 227) if number % 2 else (227, 227))
                image.putpixel((0, 0), tuple(rng.integers(256, size=3).tolist()))
                image.save(path, quality=90)
        config = load_config(
            "pacs", ["method=erm", f"data.root={folder}/data", "data.target=d", "seed=1", "data.threads=1"]
        )
        index = build_index(Path(folder, "data"), config.data)
        split, loader = split_index(index, config.data, 1), Loader("torch", index, config.data, 96, cpu)
        envs = datasets.MultipleEnvironmentImageFolder(f"{folder}/data", [3], True, {})
        cuts = [misc.split_dataset(env, int(0.2 * len(env)), misc.seed_hash(1, i)) for i, env in enumerate(envs)]
        ours = [(split.validation[d], cuts[i][0]) for i, d in enumerate("abc")] + [(split.target["d"], cuts[3][1])]
        ours += [(split.train[d], cuts[i][1]) for i, d in enumerate("abc")]
        equal = all(sorted(str(index.path(row)) for row in rows) == files(part) for rows, part in ours)
        say("split", "same" if equal else "DIFFERS", "training, validation and target files of four domains")

        (loaded,) = loader.load(evaluation_requests(index, np.arange(150, 175), 96))
        gap = (loaded.images - torch.stack([levels(envs[3][i][0]) for i in range(25)])).abs().max()
        say("target", "same" if gap == 0 else "DIFFERS", f"the largest difference is {gap:.0f} grey levels")
        twice = (levels(cuts[0][0][0][0]) - levels(cuts[0][0][0][0])).abs().mean()
        say(
            "val",
            "DIFFERS" if twice else "same",
            f"two reads of one DomainBed validation image differ by {twice:.0f} levels",
        )

        def described(x):
            x = x.float()
            r, g, b = x.mean(dim=(2, 3)).T
            chroma, tilt = (x.amax(1) - x.amin(1)).mean(dim=(1, 2)), (x[..., :112] - x[..., 112:]).mean(dim=(1, 2, 3))
            return torch.stack(
                [r, g, b, x.std(dim=(1, 2, 3)), chroma, tilt, x.diff(dim=3).abs().mean(dim=(1, 2, 3))], 1
            )

        views = Views(config, Runtime(cpu, "fp32", False), ALONE.shard(96))
        a = torch.cat(
            [described(views(batch)[0]) for batch in training_batches(config, index, split, loader, range(1, 16))]
        )
        streams = zip(*(loaders.InfiniteDataLoader(cut[1], None, 32, 0) for cut in cuts[:3]), strict=False)
        b = torch.cat([described(levels(x)) for _, step in zip(range(15), streams, strict=False) for x, _ in step])
        loader.close()
        p = [stats.ks_2samp(a[:, i], b[:, i]).pvalue for i in range(a.shape[1])]
        grey = [(each[:, 4] == 0).float().mean() for each in (a, b)]
        say(
            "weak",
            "same" if min(p) > 0.005 else "DIFFERS",
            f"{len(a)} views each, 7 statistics, least KS p {min(p):.3f}; grey {grey[0]:.3f} against {grey[1]:.3f}",
        )

        crop, p = envs[0].transform.transforms[0], []
        for size in ((227, 227), (500, 375), (900, 300)):
            a = random_boxes(np.tile(size, (4000, 1)), 0.7, rng)
            b = np.array(
                [crop.get_params(torch.empty(1, size[1], size[0]), crop.scale, crop.ratio) for _ in range(4000)]
            )
            p += [stats.ks_2samp(a[:, i], b[:, j]).pvalue for i, j in enumerate((1, 0, 3, 2))]
        say("crop", "same" if min(p) > 0.004 else "DIFFERS", f"4,000 boxes on 3 shapes, least of 12 KS p {min(p):.3f}")

        sampler = Sampler(config, index, split)
        a = np.stack([sampler.request(step).rows[:32] for step in range(1, 1001)])
        stream = loaders.InfiniteDataLoader(split.train["a"].tolist(), None, 32, 0)
        b = np.stack([rows.numpy() for _, rows in zip(range(1000), stream, strict=False)])
        p = stats.chi2_contingency([np.unique(each, return_counts=True)[1] for each in (a, b)]).pvalue
        distinct = [np.mean([len(set(rows)) for rows in each]) for each in (a, b)]
        say(
            "sampling",
            "same" if p > 0.01 else "DIFFERS",
            f"counts of files: p {p:.2f}; distinct files in 32 draws: {distinct[0]:.2f} against {distinct[1]:.2f}",
        )


if __name__ == "__main__":
    data(Path(sys.argv[1]).resolve())
