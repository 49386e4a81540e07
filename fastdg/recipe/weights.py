"""Fetches the published weights that some runs will want, ahead of them."""

import logging
from collections.abc import Iterable, Iterator

from fastdg.common.errors import UserError
from fastdg.config import Config
from fastdg.models.backbones import create_backbone
from fastdg.models.classifier import domain_model_config
from fastdg.models.needs import suited_name, suited_size
from fastdg.models.small import SMALL_NETWORKS
from fastdg.recipe.auto.for_device import SMALL, STRONG

log = logging.getLogger(__name__)


def fetch_weights(configs: Iterable[Config]) -> None:
    """It only warns of those that it cannot get: the machines that train may have them."""
    sizes = {name: config.data.image_size for config in configs for name in _published(config)}
    for name in sorted(sizes.keys() - SMALL_NETWORKS):
        log.info("making sure that the weights of %s are in the cache", name)
        try:
            create_backbone(name, True, suited_size(name, sizes[name]))
        except UserError as error:
            log.warning("%s", error)


def _published(config: Config) -> Iterator[str]:
    if config.model.pretrained is True and not config.model.init:
        if "model.name" in config.unsized:
            yield from (STRONG, SMALL) if config.train.minutes else (STRONG,)
        else:
            yield suited_name(config.model)
    if config.dcaug.needs_domains and (of_domains := domain_model_config(config)).pretrained is True:
        yield of_domains.name
