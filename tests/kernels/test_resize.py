import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fastdg.kernels import resize
from fastdg.kernels.dispatch import use_triton
from fastdg.kernels.resize import check_resize, resize_crops, resize_crops_reference
from tests.support.images import as_batch, picture

# Each image's size and its crop: shrunk, stretched, both at once, whole, and a single pixel.
CASES = [((70, 50), (3, 4, 61, 43)), ((9, 8), (2, 1, 5, 6)), ((90, 7), (0, 0, 90, 7)), ((13, 13), (0, 0, 13, 13))]
CASES.append(((4, 4), (3, 3, 1, 1)))


def by_pillow(pictures, boxes, size):
    crops = (image.crop((x, y, x + w, y + h)) for image, (x, y, w, h) in zip(pictures, boxes, strict=True))
    return as_batch([crop.resize((size, size), Image.BILINEAR) for crop in crops])


@pytest.mark.slow
@pytest.mark.parametrize("resizing", [resize_crops, resize_crops_reference])
def test_crops_are_within_a_grey_level_of_pillows(resizing, device, use_kernels):
    pictures, boxes = [picture(n, *sides) for n, (sides, _) in enumerate(CASES)], [box for _, box in CASES]
    images = [as_batch([image])[0].to(device) for image in pictures]
    images[0] = images[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)  # as a CPU's decoder lays it out
    assert use_triton(check_resize, device)
    expected = by_pillow(pictures, boxes, 17).int()
    assert (resizing(images, boxes, [(0, 0, 17, 17)] * 5, (17, 17)).cpu() - expected).abs().max() <= 1
    on_a_canvas = resizing(images, boxes, [(3, 1, 17, 17)] * 5, (19, 24)).cpu()
    assert (on_a_canvas - F.pad(expected, (3, 4, 1, 1))).abs().max() <= 1


def test_the_reference_shrinks_a_photo_in_stages_that_cuda_accepts(device, monkeypatch):
    reductions, interpolate = [], F.interpolate

    def noting(x, sides, **options):
        reductions.append(max(before / after for before, after in zip(x.shape[2:], sides, strict=True)))
        return interpolate(x, sides, **options)

    monkeypatch.setattr(F, "interpolate", noting)
    photo, box = picture(0, 400, 60).resize((4000, 600)), (0, 0, 4000, 600)
    ours = resize_crops_reference([as_batch([photo])[0].to(device)], [box], [(0, 0, 32, 32)], (32, 32))
    assert (ours.cpu().int() - by_pillow([photo], [box], 32)).abs().max() <= 1
    assert len(reductions) == 2 and max(reductions) <= resize.LARGEST_REDUCTION


def test_a_crop_outside_its_image_is_refused_before_the_kernel_reads_there(device, use_kernels):
    with pytest.raises(RuntimeError, match="smaller than its crop"):
        resize_crops([torch.zeros(3, 8, 8, dtype=torch.uint8, device=device)], [(4, 0, 5, 8)], [(0, 0, 4, 4)], (4, 4))
