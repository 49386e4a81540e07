"""The shipped configs against the published settings, typed here a second time in the authors' layout."""

import pytest

from fastdg.config import load_config
from fastdg.config.declared import BASELINES
from fastdg.config.loading import shipped_names
from fastdg.config.presets import PRESETS
from tests.support.wilds import VERSIONS

# target: rate, dropout, weight decay, λ for the label reward, λ for the domain reward
DCAUG = {
    "pacs": {
        "art_painting": (5e-5, 0.1, 1e-6, 0.2, 0.2),
        "cartoon": (3e-5, 0.5, 1e-6, 0.5, 0.2),
        "photo": (3e-5, 0, 1e-4, 0.5, 0.5),
        "sketch": (1e-5, 0.5, 1e-6, 0.2, 0.2),
    },
    "vlcs": {
        "Caltech101": (1e-5, 0.5, 1e-4, 0.2, 0.2),
        "LabelMe": (1e-5, 0.5, 1e-4, 0.5, 0.2),
        "SUN09": (1e-5, 0.5, 1e-6, 0.5, 0.2),
        "VOC2007": (1e-5, 0.5, 1e-6, 0.5, 0.8),
    },
    "officehome": {
        "Art": (3e-5, 0.5, 1e-6, 0.2, 0.2),
        "Clipart": (1e-5, 0.5, 1e-4, 0.2, 0.2),
        "Product": (1e-5, 0.5, 1e-4, 0.2, 0.2),
        "Real World": (1e-5, 0.5, 1e-6, 0.2, 0.2),
    },
    "terraincognita": {
        "location_100": (3e-5, 0.1, 1e-4, 0.8, 0.5),
        "location_38": (5e-5, 0.1, 1e-6, 0.8, 0.8),
        "location_43": (5e-5, 0, 1e-6, 0.5, 0.5),
        "location_46": (5e-5, 0.5, 1e-4, 0.8, 0.8),
    },
    "domainnet": {
        "clipart": (3e-5, 0.1, 1e-4, 0.8, 0.8),
        "infograph": (3e-5, 0.1, 1e-4, 0.8, 0.8),
        "painting": (3e-5, 0.1, 1e-6, 0.8, 0.5),
        "quickdraw": (3e-5, 0.1, 1e-6, 0.5, 0.8),
        "real": (3e-5, 0.1, 1e-6, 0.8, 0.8),
        "sketch": (3e-5, 0.1, 1e-6, 0.5, 0.8),
    },
}
ERM_ON_PACS_AND_VLCS = [(3e-5, 0, 1e-6), (5e-5, 0.5, 1e-4), (5e-5, 0.5, 1e-4), (3e-5, 0.5, 1e-6)]


def tuned(config):
    return config.optim.lr, config.model.dropout, config.optim.weight_decay


@pytest.mark.parametrize("name", DCAUG)
def test_each_target_gets_its_published_row(name):
    for number, (target, row) in enumerate(DCAUG[name].items()):
        label, domain, erm = (
            load_config(name, [f"data.target={target}", f"method={method}"])
            for method in ("teach_dcaug", "dcaug_domain", "erm")
        )
        assert (*tuned(label), label.dcaug.lam, domain.dcaug.lam) == row
        assert tuned(domain) == row[:3]
        assert tuned(erm) == (ERM_ON_PACS_AND_VLCS[number] if name in ("pacs", "vlcs") else row[:3])


@pytest.mark.parametrize("name", DCAUG)
def test_the_domainbed_protocol(name):
    config = load_config(name)
    model, train = config.model, config.train
    assert (model.name, model.pretrained, model.freeze_bn, model.feature_scale) == (
        "resnet50.tv_in1k",
        True,
        True,
        None,
    )
    assert (train.steps, train.eval_every) == ((15000, 1000) if name == "domainnet" else (5000, 200))
    assert (config.data.image_size, config.data.batch_per_domain, config.data.holdout) == (224, 32, 0.2)
    assert (config.optim.name, config.teacher.decay, config.sfa.gamma, config.sfa.update_every) == (
        "adam",
        0.999,
        1,
        12,
    )
    assert config.data.target in DCAUG[name] and (config.data.pixels, config.data.split) == ("plain", "domainbed")


@pytest.mark.parametrize(
    ("name", "network", "steps", "rates", "gamma", "update_every"),
    [
        ("digits_sfa", "digits_cnn", 6000, (0.01, 0.01, 0.02), 3, 8),
        ("pacs_sfa", "resnet18.tv_in1k", 3500, (0.001, 0.001, 0.002), 1, 12),
        ("vlcs_sfa", "alexnet", 4000, (0.0002, 0.0001, 0.0002), 1, 20),
    ],
)
def test_the_sfa_protocol(name, network, steps, rates, gamma, update_every):
    simple, config = (load_config(name, [f"method={method}"]) for method in ("sfa_s", "sfa_a"))
    assert (config.optim.lr, *(c.optim.lr * c.optim.backbone_lr_scale for c in (simple, config))) == rates
    assert (config.model.name, config.train.steps, 3 * config.data.batch_per_domain) == (network, steps, 42)
    assert (config.sfa.gamma, config.sfa.update_every, config.sfa.warmup) == (gamma, update_every, 500)
    assert (config.optim.name, config.optim.momentum, config.optim.weight_decay) == ("sgd", 0.9, 5e-4)
    assert (config.model.feature_scale, config.model.freeze_bn) == (8, False)
    assert (simple.sfa.adaptive, config.sfa.adaptive) == (False, True)


def test_epi_fcr_has_a_third_of_the_rate_on_the_digits_and_its_authors_rate_on_pacs():
    rates = [load_config(name, ["method=epi_fcr"]).optim.lr for name in ("digits_sfa", "pacs_sfa")]
    assert rates == [0.0033, 0.001]


@pytest.mark.parametrize("name", DCAUG)
def test_other_papers_methods_have_domainbeds_defaults(name):
    for method in (*BASELINES, "sam", "erm++", "swad"):
        config = load_config(name, [f"method={method}", f"data.target={list(DCAUG[name])[-1]}"])
        dropout = 0.5 if method == "mdsdi" else 0  # its authors' own
        assert (config.optim.lr, config.model.dropout, config.optim.weight_decay) == (5e-5, dropout, 0)
    assert config.train.eval_every == {"vlcs": 50, "domainnet": 500}.get(name, 100)


# rate, dropout, weight decay, and MIRO's λ or SAGM's α, from the commands in their authors' repositories
MIRO_AND_SAGM = {
    "pacs": ((3e-5, 0, 0, 0.01), (3e-5, 0.5, 1e-4, 1e-3)),
    "vlcs": ((1e-5, 0.5, 1e-6, 0.01), (1e-5, 0.5, 1e-4, 1e-3)),
    "officehome": ((3e-5, 0.1, 1e-6, 0.1), (1e-5, 0.5, 1e-4, 5e-4)),
    "terraincognita": ((3e-5, 0, 1e-4, 0.1), (1e-5, 0.5, 1e-4, 1e-3)),
    "domainnet": ((3e-5, 0.1, 0, 0.1), (3e-5, 0.5, 1e-6, 5e-4)),
}


@pytest.mark.parametrize("name", DCAUG)
def test_the_add_ons_have_their_authors_settings(name):
    methods = "miro", "sagm", "miro swad.enabled=true", "erm++"
    miro, sagm, both, plus = (load_config(name, f"method={method}".split()) for method in methods)
    assert ((*tuned(miro), miro.miro.lam), (*tuned(sagm), sagm.sam.alpha)) == MIRO_AND_SAGM[name]
    assert (*tuned(both), both.miro.lam, both.swad.ratio) == (5e-5, 0, 0, miro.miro.lam, 1.2 if name == "vlcs" else 1.3)
    assert (plus.model.name, plus.model.freeze_bn, plus.data.replacement) == ("resnet50.ram_in1k", False, False)
    assert plus.train.retrain and plus.train.steps == 4 * miro.train.steps


def test_no_config_freezes_the_batch_norm_of_erm_plus_plus():
    assert not [name for name in shipped_names() if load_config(name, ["method=erm++"]).model.freeze_bn]


@pytest.mark.parametrize("name", ["digits_sfa", "pacs_sfa", "vlcs_sfa"])
def test_no_other_papers_method_gets_sfas_normalised_feature(name):
    for method in (*BASELINES, "swad", "sam", "sagm", "miro", "erm++"):
        assert load_config(name, [f"method={method}"]).model.feature_scale is None


def test_a_method_sets_its_keys_in_any_config():
    others = "demo auto custom digits_sfa pacs_sfa vlcs_sfa rotated_mnist colored_mnist spawrious"
    assert set(shipped_names()) == {*DCAUG, *VERSIONS, *others.split(), "distill"}
    names = [name for name in shipped_names() if name != "distill"]  # a student's steps have no domains
    for number, method in enumerate(PRESETS):
        name = names[number % len(names)]
        config = load_config(name, [f"method={method}", "probe.enabled=false"])
        assert config.sfa.enabled == ("sfa" in method)
        assert (config.dcaug.reward != "none") == ("dcaug" in method)
        assert config.teacher.final == method.startswith(("teach", "erm++"))
        assert config.swad.enabled == (method == "swad")
        assert config.sam.kind == (method if method in ("sam", "sagm") else "none")
        assert config.miro.enabled == (method == "miro")
        assert config.objective.name == (method if method in BASELINES else "erm")
