import pytest
import torch

import fastdg


def logits_for(losses):
    """Two classes, with these cross-entropies for label 0."""
    p = torch.tensor(losses).neg().exp()
    return torch.stack([p, 1 - p], dim=-1).log()


@pytest.mark.parametrize(("lam", "expected"), [(0.2, [1, 1, 0, 1]), (0.8, [1, 0, 1, 1])])
def test_a_choice_worked_by_hand(lam, expected, device):
    # Harder for the student alone; harder for both; easier for both; a tie, which goes to the wider view.
    student = logits_for([[1.0, 1, 2, 1], [3, 3, 1, 1]]).to(device)
    teacher = logits_for([[1.0, 1, 2, 1], [1, 3, 1, 1]]).to(device)
    weak, labels = torch.zeros(4, 3, 2, 2, device=device), torch.zeros(4, dtype=torch.int64, device=device)
    images, chose_wider = fastdg.select_views(weak, weak + 1, student, teacher, labels, lam)
    assert chose_wider.dtype == torch.bool
    assert chose_wider.tolist() == expected == images.mean(dim=(1, 2, 3)).tolist()


def test_logits_in_the_wrong_layout_are_refused():
    images, logits = torch.zeros(3, 3, 2, 2), torch.zeros(6, 5)
    with pytest.raises(ValueError, match=r"need logits \[2, 3, C\]"):
        fastdg.select_views(images, images, logits, logits, torch.zeros(3), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("first_loss", [0.5, 2.0])
@pytest.mark.parametrize("scored", [1, 3])
def test_the_first_image_can_choose_for_the_whole_batch(first_loss, scored, device, use_kernels):
    student = logits_for([[1.0, 1, 1], [first_loss, 2, 0.5]])[:, :scored].to(device)
    weak, labels = torch.zeros(3, 1, device=device), torch.zeros(scored, dtype=torch.int64, device=device)
    images, chose_wider = fastdg.select_views(weak, weak + 1, student, student, labels, 0.2, per_sample=False)
    assert chose_wider.tolist() == images.flatten().tolist() == [first_loss > 1] * 3
