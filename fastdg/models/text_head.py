"""`model.head=text`: a head made from the classes' names, by the text encoder that the backbone was trained with."""

import re
from typing import Any

import torch
from huggingface_hub import snapshot_download

from fastdg.common.errors import UserError, first_line
from fastdg.models.backbones import OPEN_CLIP_FILES, open_clip_repository, published_as
from fastdg.models.classifier import Classifier

FILES = ["open_clip_model.safetensors", "*.json", "merges.txt"]  # the weights are there as a pickle too
NAMES_AT_ONCE = 64


def start_from_names(model: Classifier) -> None:
    name, published = model.config.name, published_as(model.config)
    repository = open_clip_repository(name)
    if published and "_clip_" in name and "_ft_" not in str(published.tag):
        repository = published.hf_hub_id  # it holds open_clip's files too
    if not repository:
        raise UserError(
            f"model.head=text needs a backbone with a text encoder, and fastdg knows none for {name}. "
            f"Use one of timm's CLIP models that is not fine-tuned, or {' or '.join(OPEN_CLIP_FILES)}."
        )
    set_head(model, *_download(repository))


def _download(repository: str) -> tuple[Any, Any]:
    try:
        import open_clip
        import transformers  # noqa: F401 (for the tokenizer)
    except ImportError:
        raise UserError('model.head=text needs open_clip. Install it with `pip install "fastdg[text]"`.') from None
    try:
        with torch.random.fork_rng(devices=[]):
            source = f"local-dir:{snapshot_download(repository, allow_patterns=FILES)}"
            return open_clip.create_model(source, require_pretrained=True).eval(), open_clip.get_tokenizer(source)
    except Exception as error:  # the hub, the network and open_clip share no error type
        raise UserError(f"model.head=text cannot download {repository}: {first_line(error)}.") from None


@torch.no_grad()
def set_head(model: Classifier, clip: Any, tokenizer: Any) -> None:
    """`clip` divides each image's feature by its length. A linear head cannot, and takes a typical length instead.

    That changes the confidence a little, and no label.
    """
    prompts = [model.config.prompt.replace("CLASS", re.sub(r"[_\s]+", " ", name)) for name in model.classes]
    texts = torch.cat([clip.encode_text(part, normalize=True) for part in tokenizer(prompts).split(NAMES_AT_ONCE)])
    with model.in_eval_mode():
        features = model.head.prepare(model.features(model.trial_input(2)))
    if (projection := getattr(clip.visual, "proj", None)) is not None:  # CLIP's, which timm has as its classifier
        features, texts = features @ projection, texts @ projection.T
    model.head.weight.copy_(texts * clip.logit_scale.exp() / features.norm(dim=1).mean())
    model.head.bias.fill_(0 if clip.logit_bias is None else float(clip.logit_bias))
