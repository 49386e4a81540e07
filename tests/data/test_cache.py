import shutil
from contextlib import closing

import numpy as np
import torch

from fastdg.config.schema import DataConfig
from fastdg.data.index.building import build_index
from fastdg.data.loading.cache import CachedLoader
from fastdg.data.loading.loader import Loader
from fastdg.data.loading.requests import evaluation_requests


def test_what_fits_is_decoded_once_and_the_rest_every_time(backend, digits, tmp_path, device):
    index = build_index(shutil.copytree(digits, tmp_path / "copy"))
    requests = list(evaluation_requests(index, np.arange(20), 8))
    with closing(Loader(backend, index, DataConfig(image_size=10), 8, device)) as loader:
        cached = CachedLoader(loader, budget=19 * 300)  # two of the three batches
        first = torch.cat([loaded.images for loaded in cached.load(requests)])
        for row in range(16):
            (index.root / index.files[row]).unlink()
        assert torch.equal(torch.cat([loaded.images for loaded in cached.load(requests)]), first) and len(first) == 20
        (index.root / index.files[19]).unlink()
        assert [loaded.failed for loaded in cached.load(requests)] == [[], [], [3]]
