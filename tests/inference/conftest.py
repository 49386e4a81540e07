import pytest
from PIL import Image

from tests.support.images import picture
from tests.support.runs import train
from tests.support.using import NAMES


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Tinted pictures, some too faintly to tell, and not square."""
    root, out = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("run")
    for number, (domain, count) in enumerate({"collage": 15, "neon": 25, "pen": 10}.items()):
        for colour, name in NAMES.items():
            (root / domain / name).mkdir(parents=True)
            for n in range(count):
                Image.blend(picture(100 * number + n), Image.new("RGB", (48, 40), colour), n % 5 / 12).save(
                    root / domain / name / f"{n}.png"
                )
    result = train(
        root, out, "method=erm train.steps=30 train.eval_every=10 augment.jitter=0 augment.gray=0 data.backend=torch"
    )
    assert 0.5 < result["target_accuracy"] < 1
    return root, out, result
