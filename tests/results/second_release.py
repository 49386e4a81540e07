"""Folders that the second release (5aa434d) itself wrote. The archive beside this file never changes.

It has `data`, the `weights.safetensors` that the runs began from, and for each command a run in `whole`, and one in
`stopped` that got SIGTERM in step 4. `sweep` has finished. Most channels of those weights are zero and stay so, which
is why the archive is small.
"""

import tarfile
from pathlib import Path

KEYS = "data.root=data data.target=fog data.image_size=16 data.backend=torch train.device=cpu train.precision=fp32"
KEYS += " model.name=digits_cnn model.pretrained=weights.safetensors train.steps=8 train.eval_every=2 train.log_every=3"
DEMO = f"demo {KEYS} data.batch_per_domain=3"
RUNS = {
    "auto": f"auto {KEYS} train.minutes=null",
    "ddaig": f"{DEMO} method=ddaig ddaig.width=4 ddaig.warmup=1",
    "miro_and_swad": f"{DEMO} method=miro swad.enabled=true",
}
SWEEP = f"{DEMO} method=erm,coral"


def unpack(folder):
    with tarfile.open(Path(__file__).with_suffix(".tar.xz")) as archive:
        archive.extractall(folder, filter="data")
