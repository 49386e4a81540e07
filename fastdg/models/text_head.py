"""`model.head=text`: a head made from the classes' names, by the text encoder that the backbone was trained with."""

import re
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from fastdg.common.errors import UserError, first_line
from fastdg.config.schema import ModelConfig
from fastdg.models.backbones import OPEN_CLIP_FILES, open_clip_repository, published_as
from fastdg.models.classifier import Classifier

FILES = ["open_clip_model.safetensors", "*.json", "merges.txt"]  # the weights are there as a pickle too
NAMES_AT_ONCE = 64


def text_encoder_of(config: ModelConfig) -> str | None:
    """The repository that holds it, if the backbone is the very one that it was trained with."""
    if config.pretrained is not True or config.init or config.backbones > 1 or config.standardize:
        return None
    published = published_as(config)
    if published and "_clip_" in config.name and "_ft_" not in str(published.tag):
        return published.hf_hub_id  # it holds open_clip's files too
    return open_clip_repository(config.name)


def head_from_names(model: Classifier) -> tuple[Tensor, Tensor]:
    """Its weight and its bias."""
    if not (repository := text_encoder_of(model.config)):
        raise UserError(
            f"model.head=text needs a backbone with a text encoder, and fastdg knows none for {model.config.name}. "
            f"Use one of timm's CLIP models that is not fine-tuned, or {' or '.join(OPEN_CLIP_FILES)}."
        )
    return head_by(*_download(repository), model)


@torch.no_grad()
def start_from_names(model: Classifier) -> None:
    for own, value in zip((model.head.weight, model.head.bias), head_from_names(model), strict=True):
        own.copy_(value)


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
def head_by(clip: Any, tokenizer: Any, model: Classifier) -> tuple[Tensor, Tensor]:
    """`clip` divides each image's feature by its length. A linear head cannot, and takes a typical length instead.

    That changes the confidence a little, and no label.
    """
    prompts = [model.config.prompt.replace("CLASS", re.sub(r"[_\s]+", " ", name)) for name in model.classes]
    texts = torch.cat([clip.encode_text(part, normalize=True) for part in tokenizer(prompts).split(NAMES_AT_ONCE)])
    with model.in_eval_mode():
        features = model.head.prepare(model.features(model.trial_input(2))).cpu()
    if (projection := getattr(clip.visual, "proj", None)) is not None:  # CLIP's, which timm has as its classifier
        features, texts = features @ projection, texts @ projection.T
    bias = torch.full((len(texts),), 0.0 if clip.logit_bias is None else float(clip.logit_bias))
    return texts * clip.logit_scale.exp() / features.norm(dim=1).mean(), bias
