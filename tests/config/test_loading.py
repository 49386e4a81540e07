import pickle
import re

import pytest
import yaml

from fastdg.common.errors import UserError
from fastdg.config import load_config, to_yaml
from fastdg.config.checks import KEYS
from fastdg.config.run_file import HEADER
from tests.support.runs import CHECKOUT


def from_text(tmp_path, text, *arguments, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "mine.yaml", arguments)


def test_an_argument_wins_over_the_row_and_the_preset():
    config = load_config("pacs", ["data.target=sketch", "optim.lr=2e-4", "teacher.final=false"])
    assert (config.optim.lr, config.model.dropout, config.teacher.final) == (2e-4, 0.5, False)


def test_a_target_without_a_row_gets_the_files_own_values():
    config = load_config("configs/pacs.yaml", ["data.target=my_camera"])
    assert (config.optim.lr, config.model.dropout, config.dcaug.lam) == (5e-5, 0, 0.5)


def test_a_file_wins_over_the_rows_of_its_base(tmp_path):
    config = from_text(tmp_path, "base: pacs\ndata: {target: sketch}\noptim.lr: 7e-5\n")
    assert (config.optim.lr, config.model.dropout) == (7e-5, 0.5)
    assert config.out == "runs/mine-teach_dcaug-sketch-seed0"


def test_a_resolved_config_reads_back_the_same_and_can_change_method(tmp_path):
    config = load_config("vlcs", ["data.target=007", "method=teach_dcaug_sfa", "data.root=no", "model.pretrained=w"])
    assert (config.data.target, config.data.root) == ("007", "no")
    assert from_text(tmp_path, to_yaml(config)) == config
    erm = from_text(tmp_path, to_yaml(config), "method=erm")
    assert (erm.sfa.enabled, erm.dcaug.reward, erm.augment.policy, erm.teacher.final) == (False, "none", "none", False)


def test_another_method_on_a_stored_run_gets_its_whole_preset(tmp_path):
    stored = f"{HEADER}\n{to_yaml(load_config('pacs', ['method=erm', 'optim.beta2=0.95']))}"
    plus = from_text(tmp_path, stored, "method=erm++")
    assert (plus.train.head_warmup, plus.data.replacement, plus.model.freeze_bn) == (501, False, False)
    dann = from_text(tmp_path, stored, "method=dann")
    assert (dann.optim.beta1, dann.optim.beta2) == (0.5, 0.95)  # what the run was given stays
    assert from_text(tmp_path, "method: erm\nmodel.freeze_bn: true\n", "method=erm++").model.freeze_bn


def test_erm_plus_plus_warms_its_head_at_domainbeds_rate_on_the_mnist_sets():
    assert load_config("colored_mnist", ["method=erm++"]).erm_plus_plus.head_lr == 5e-5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_editors_save_it(tmp_path, encoding):
    config = from_text(tmp_path, "# é\r\noptim:\r\n  lr: 5e-5\r\nsfa:\r\n  # gamma: 2\r\n", encoding=encoding)
    assert config.optim.lr == 5e-5 and config.sfa.gamma == 1


@pytest.mark.parametrize("name", ["007", "1.10", "no", "2024-01-01", "1e3", "1_000", "12:30", "0x1F"])
def test_names_stay_as_they_are_written(tmp_path, name):
    text = f"""
        data:
          root: {name}  # a comment
          target: {name}
          sources: [010, 'on', é]
          rename: {{ {name}: 01, 1: yes }}
        rows: [{{when: {{data.target: {name} }}, set: {{seed: 7}}}}]
    """
    config = from_text(tmp_path, text, "data.rename.a.b=c")
    assert (config.data.root, config.data.target, config.data.sources) == (name, name, ["010", "on", "é"])
    assert config.data.rename == {name: "01", "1": "yes", "a.b": "c"} and config.seed == 7
    assert from_text(tmp_path, to_yaml(config)) == config


def test_lists_of_names_on_the_command_line():
    given = ["b,a", "[b, 007]", '["a,b"]', "null"]
    assert [load_config("pacs", [f"data.target={text}"]).data.target for text in given] == [
        ["a", "b"],
        ["007", "b"],
        "a,b",
        None,
    ]
    assert load_config("pacs", ["data.target=b,a"]).out == "runs/pacs-teach_dcaug-a+b-seed0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lr: 1\n bad", "line 3"),
        ("seed: 1\nseed: 2\n", "line 2: found duplicate key"),
        ("optim: {rl: 1}", "mine.yaml: unknown key 'optim.rl'. Did you mean 'optim.lr'?"),
        ("optim:\n\tlr: 1", "not tabs"),
        ('seed: 1\ndata: {root: "C:\\data"}', "line 2: found unknown escape character 'd'. Write a path"),
        ("data: {rename: [a, b]}", "must map names to values"),
        ("- seed", "expected lines of `key: value`"),
        ("base: mine.yaml", "its own base"),
        ("base: pasc", "Did you mean 'pacs'?"),
        ("rows: [{set: {seed: 1}}]", "`rows` must be a list"),
        ("train: {steps: 1.5}", "train.steps must be a whole number"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lr=1", "Did you mean 'optim.lr'?"),
        ("optim=adam", "optim.name"),
        ("seed", "not key=value"),
        ("optim.lr=nan", "must be above 0"),
        ("optim.lr=fast", "must be a number"),
        ("teacher.decay=1", "below 1"),
        ("train.precision=bf61", "Did you mean 'bf16'?"),
        ("train.compile=maybe", "auto, true, false"),
        ("data.target=", "or null"),
        ("data.target=[a", "left open"),
        ("data.sources=art_painting", "must not be trained on"),
        ("data.columns.lable=x", "Did you mean 'label'?"),
        ("augment.policy=none", "makes only one"),
        ("method=randaugment augment.space=wider", "continuous"),
        ("method=sfa_s sfa.alpha=false sfa.beta=false", "no noise term"),
    ],
)
def test_a_bad_argument_is_explained(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("pacs", arguments.split())


def test_the_manual_lists_every_key_with_its_default():
    rows = dict(
        re.findall(r"^\| `([a-z0-9_.]+)` \| `([^`]*)` \|", (CHECKOUT / "docs/config.md").read_text(), re.MULTILINE)
    )
    listed = {key: yaml.safe_load(text) for key, text in rows.items()}
    assert listed == {key: item.default for key, item in KEYS.items()}


def test_another_method_keeps_your_betas_and_drops_its_presets(tmp_path):
    (tmp_path / "dann.yaml").write_text("method: dann\noptim: {beta1: 0.5, beta2: 0.95}")
    optim = load_config(tmp_path / "dann.yaml", ["method=erm"]).optim
    assert (optim.beta1, optim.beta2) == (0.9, 0.95)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_gives_the_defaults(tmp_path, caplog, encoding):
    assert from_text(tmp_path, "", "seed=3", encoding=encoding).seed == 3 and not caplog.text


def test_an_entry_of_a_mapping_is_a_key_in_a_file_too(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "data.rename.Bond: 007\nobjective: {name: 'a.py:A', options.kind: no}\n"
        "rows: [{when: {objective.options.weight: [1, 2]}, set: {optim.lr: 0.5, objective.options.depth: 3}}]"
    )
    plain, chosen = (load_config(file, [f"objective.options.weight={weight}"]) for weight in (3, 2))
    assert (plain.data.rename, plain.optim.lr, chosen.optim.lr) == ({"Bond": "007"}, 5e-5, 0.5)
    assert chosen.objective.options == {"kind": "no", "depth": "3", "weight": "2"}


def test_a_config_can_be_sent_to_another_process():
    config = load_config("pacs", ["method=coral", "coral.gamma=3", "swad.enabled=true"])
    assert pickle.loads(pickle.dumps(config)) == config
