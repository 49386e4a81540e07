"""T3A (Iwasawa and Matsuo, NeurIPS 2021): a new head, from the features that the old head is surest of.

The supports begin as the head's rows. Each feature joins the class that the old head gives it, and a class keeps the
M of lowest entropy. Then w_c = the normalised sum of class c's normalised supports, with no bias.
"""

import torch
import torch.nn.functional as F

from fastdg.methods.adaptation import Batches, entropy
from fastdg.models.classifier import Classifier


@torch.no_grad()
def t3a(model: Classifier, batches: Batches, most_supports: int) -> None:
    head = model.head.linear()
    supports = list(F.normalize(head.weight, dim=1).split(1))  # for each class, [M, F]
    entropies = list(entropy(head(head.weight)).split(1))
    for images in batches():
        z = model.head.prepare(model.features(images))
        logits = head(z)
        labels, doubt = logits.argmax(dim=1), entropy(logits)
        for c in labels.unique().tolist():
            candidates = torch.cat([entropies[c], doubt[labels == c]])
            surest = candidates.argsort(stable=True)[:most_supports]
            supports[c], entropies[c] = (
                torch.cat([supports[c], F.normalize(z[labels == c])])[surest],
                candidates[surest],
            )
    head.weight.copy_(F.normalize(torch.stack([own.sum(dim=0) for own in supports]), dim=1))
    head.bias.zero_()
