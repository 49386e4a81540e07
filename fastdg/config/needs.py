"""Compares what a run's methods need with what its keys give them."""

from fastdg.common.errors import UserError
from fastdg.config.declared import METHODS
from fastdg.config.fields import Needs
from fastdg.config.schema import Config


def check_methods(config: Config) -> None:
    if config.dcaug.needs_domains:
        check_needs(f"dcaug.reward={config.dcaug.reward}", Needs(sampling="every_source"), config)
    if config.sfa.enabled and config.sfa.adaptive:
        check_needs("sfa.adaptive=true", Needs(one_label=True), config)
    for name, method in METHODS.items():
        if config.has(name):
            check_needs(name, method.needs, config)


def check_needs(name: str, needs: Needs, config: Config) -> None:
    """The numbers of domains and of their images wait for the data. `Setup.require` checks those."""
    data = config.data
    if needs.one_label and data.multilabel:
        raise UserError(
            f"{name} needs one class for each image, and data.multilabel=true allows any number. Leave it out."
        )
    wanted = "every source in each step" if needs.sampling == "every_source" else "a step's images by domain"
    if needs.sampling != "any" and data.sampling == "images":
        raise UserError(f"{name} needs {wanted}, which data.sampling=images does not give. Set data.sampling=domains.")
    if needs.sampling == "every_source" and data.domains_per_step:
        raise UserError(
            f"{name} needs {wanted}, which data.domains_per_step={data.domains_per_step} does not give. "
            "Set data.domains_per_step=null."
        )
    for what, holds in needs.also.items():
        if not holds(config):
            raise UserError(f"{name} needs {what}.")
