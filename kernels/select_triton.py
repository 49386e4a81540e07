"""DCAug's choice of view in one launch. Only the chosen view of each sample is read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import dense, laid_out

PIXELS_PER_PROGRAM = 8192
FEWEST_COLUMNS = 128  # one for each thread, so that another number of sources needs no other kernel


@triton.jit
def _cross_entropy(logits: tl.tensor, label: tl.tensor, classes: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    row = tl.load(logits + column, mask=column < classes, other=float("-inf")).to(tl.float32)
    row -= tl.max(row, axis=0)
    return tl.log(tl.sum(tl.exp(row), axis=0)) - tl.sum(tl.where(column == label, row, 0.0), axis=0)


@triton.jit
def _reward(
    student: tl.tensor,
    student_label: tl.tensor,
    student_classes: tl.tensor,
    teacher: tl.tensor,
    teacher_label: tl.tensor,
    teacher_classes: tl.tensor,
    row: tl.tensor,
    lam: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    diversity = _cross_entropy(student + row * student_classes, student_label, student_classes, BLOCK)
    consistency = _cross_entropy(teacher + row * teacher_classes, teacher_label, teacher_classes, BLOCK)
    return (1 - lam) * diversity - lam * consistency


@triton.jit(do_not_specialize=["batch", "student_classes", "teacher_classes"])
def select_kernel(
    weak: tl.tensor,
    wider: tl.tensor,
    student: tl.tensor,
    student_labels: tl.tensor,
    teacher: tl.tensor,
    teacher_labels: tl.tensor,
    images: tl.tensor,
    chose_wider: tl.tensor,
    rewards: tl.tensor,
    batch: tl.tensor,
    pixels: tl.tensor,
    student_classes: tl.tensor,
    teacher_classes: tl.tensor,
    lam: tl.tensor,
    CLASS_BLOCK: tl.constexpr,
    PIXEL_BLOCK: tl.constexpr,
) -> None:
    # Every program of a sample works the choice out again: a few hundred logits cost less than a second launch.
    sample, part = tl.program_id(0), tl.program_id(1)
    y_s, y_t = tl.load(student_labels + sample), tl.load(teacher_labels + sample)
    of_weak = _reward(student, y_s, student_classes, teacher, y_t, teacher_classes, sample, lam, CLASS_BLOCK)
    of_wider = _reward(student, y_s, student_classes, teacher, y_t, teacher_classes, batch + sample, lam, CLASS_BLOCK)
    tl.store(rewards + sample, of_weak, mask=part == 0)
    tl.store(rewards + batch + sample, of_wider, mask=part == 0)
    take_wider = of_wider >= of_weak
    tl.store(chose_wider + sample, take_wider, mask=part == 0)

    pixel = part * PIXEL_BLOCK + tl.arange(0, PIXEL_BLOCK)
    offset = sample.to(tl.int64) * pixels + pixel
    if take_wider:
        tl.store(images + offset, tl.load(wider + offset, mask=pixel < pixels), mask=pixel < pixels)
    else:
        tl.store(images + offset, tl.load(weak + offset, mask=pixel < pixels), mask=pixel < pixels)


def select_triton(
    weak: Tensor, wider: Tensor, student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], lam: float
) -> tuple[Tensor, Tensor, Tensor]:
    weak = dense(weak)
    batch, pixels = len(weak), weak[0].numel()
    classes = student[0].shape[2], teacher[0].shape[2]
    images = weak.new_empty_strided(weak.shape, weak.stride())
    chose_wider = weak.new_empty(batch, dtype=torch.bool)
    rewards = weak.new_empty((2, batch), dtype=torch.float32)
    with torch.cuda.device_of(weak):
        select_kernel[batch, triton.cdiv(pixels, PIXELS_PER_PROGRAM)](
            weak,
            laid_out(wider, weak.stride()),
            *(tensor.contiguous() for tensor in (*student, *teacher)),
            images,
            chose_wider,
            rewards,
            batch,
            pixels,
            *classes,
            float(lam),
            CLASS_BLOCK=triton.next_power_of_2(max(*classes, FEWEST_COLUMNS)),
            PIXEL_BLOCK=PIXELS_PER_PROGRAM,
        )
    return images, chose_wider, rewards
