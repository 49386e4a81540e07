"""Which methods can train on a step that does not take images of every source."""

from fastdg.common.errors import UserError
from fastdg.config.schema import Config

WITHOUT_DOMAINS = ("erm", "mixup", "mixstyle", "rsc", "sagnet", "jigen", "eisnet")
# These compare a step's domains, and keep nothing about any one of them.
WITHIN_A_STEP = ("coral", "mmd", "irm", "mldg", "masf", "ccsa", "mmd_aae")


def check_sampling(config: Config) -> None:
    data, objective = config.data, config.objective
    if data.takes_every_source:
        return
    is_by_images = data.sampling == "images"
    if is_by_images and data.domains_per_step:
        raise UserError(
            "data.sampling=images draws no domains. Set data.sampling=domains, or data.domains_per_step=null."
        )
    key, cure = f"data.domains_per_step={data.domains_per_step}", "data.domains_per_step=null"
    if is_by_images:
        key, cure = "data.sampling=images", "data.sampling=domains"
    if config.dcaug.needs_domains:
        method = f"dcaug.reward={config.dcaug.reward}"
    elif (
        objective.is_own or objective.name in WITHOUT_DOMAINS or (objective.name in WITHIN_A_STEP and not is_by_images)
    ):
        return
    else:
        method = objective.name
    needs = "a step's images by domain" if method in WITHIN_A_STEP else "every source in each step"
    raise UserError(f"{method} needs {needs}, which {key} does not give. Set {cure}.")
