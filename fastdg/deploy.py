"""Taking a trained model to a new domain, and out of fastdg: what `audit`, `adapt --labels` and `export` call."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdg.common.cells import as_text_cell, csv_line
from fastdg.common.errors import UserError, check_range
from fastdg.common.outputs import OutputFile
from fastdg.common.paths import user_path
from fastdg.config.python_values import python_settings
from fastdg.data.label_table import MOST_ROWS, lines_to_label
from fastdg.data.layouts.walk import image_paths
from fastdg.model.audit import Audit, compare
from fastdg.model.decision import Options
from fastdg.model.serving import prepared
from fastdg.model.teach import teach
from fastdg.model.trained import Model, load
from fastdg.model.wrong_labels import LabelAudit, Suspect, find_wrong_labels
from fastdg.report import audit as pages
from fastdg.run import Run
from fastdg.run.derived import derived_folder

if TYPE_CHECKING:
    from fastdg.model.export import Export

AUDIT_FORMAT = 1
TO_LABEL, WRONG_LABELS = "to_label.csv", "wrong_labels.csv"

Trained = str | Path | Run | Model


def audit(
    run: Trained,
    images: Any = (),
    keys: Mapping[str, Any] | None = None,
    *,
    out: str | Path,
    label: int = 60,
    measure: int | None = None,
    seed: int = 0,
    force: bool = False,
) -> Audit | LabelAudit:
    """Says how unlabelled images differ from what a model knows, as `fastdg audit` does.

    With no images, or with the run's own data, it looks for wrong labels in that data instead.

    Args:
        run: A run, its folder or its model file, or a model that `fastdg.load` gave.
        images: The path of a folder, or a list of paths.
        keys: For wrong labels, `data.` keys as for `Model.evaluate`, such as another `data.root`.
        out: The folder for the page and the tables.
        label: How many images `to_label.csv` lists.
        measure: How many of those are drawn at random to measure. The default is half, and the others teach.
        seed: That of the draws.
        force: Whether to replace a file that fastdg did not write, or that has been changed since.
    """
    measure = label // 2 if measure is None else measure
    check_range("--label", label, 0, MOST_ROWS)
    check_range("--measure", measure, 0, max(0, label - 1))
    check_range("--seed", seed, 0, 2**32 - 1)
    paths, folder = list(map(user_path, [images] if isinstance(images, str | os.PathLike) else images)), user_path(out)
    model, given = _model(run), python_settings(keys)
    if checks_labels(model, paths):
        page, table = (
            OutputFile(folder / "wrong_labels.html", "html", force),
            OutputFile(folder / WRONG_LABELS, "csv", force),
        )
        checked = find_wrong_labels(model, given)
        table.write_parts(_suspect_lines(checked.suspects))
        page.write(pages.labels_page(checked, model))
        return checked
    if given:
        raise UserError(
            f"{min(given)} is for finding wrong labels, and the images {paths[0]} for finding drift. Give one."
        )

    label = 0 if model.multilabel else label
    page, record = (OutputFile(folder / f"audit.{kind}", kind, force) for kind in ("html", "json"))
    to_label = OutputFile(folder / TO_LABEL, "csv", force) if label else None
    found = compare(prepared(model), image_paths(paths), max(0, label - measure), min(label, measure), seed)
    if to_label:
        to_label.write_parts(lines_to_label(found.teach, found.measure))
    pictured = {name: [each._asdict() for each in getattr(found, name)] for name in ("typical", "strangest")}
    record.write(json.dumps({"format": AUDIT_FORMAT} | asdict(found) | pictured, indent=2).encode())
    page.write(pages.page(found, model, paths))
    return found


def adapt(run: Trained, labels: str | Path, *, out: str | Path, force: bool = False) -> dict[str, Any]:
    """Teaches a model a new domain from a few labels, as `fastdg adapt --labels` does. The original stays as it is.

    Args:
        run: As for `audit`.
        labels: The path of `to_label.csv`, filled in.
        out: The new model's folder.
        force: As for `audit`.

    Returns:
        The fields of `adaptation.json`. Its `measured` compares the two models on the images to measure.
    """
    model = _model(run).copy()
    with derived_folder(user_path(out), "adapt", [model.card.path], force) as folder:
        return teach(model, user_path(labels), folder)


def export(
    run: Trained,
    onnx: str | Path,
    keys: Mapping[str, Any] | None = None,
    *,
    int8: bool = False,
    embed: bool = False,
    force: bool = False,
    **options: Any,
) -> "Export":
    """Writes a model as ONNX, with its model card beside it, as `fastdg export` does.

    Args:
        run: As for `audit`.
        onnx: The file to write.
        keys: With `int8`, `data.` keys that name other labelled images to check it on.
        int8: Whether to quantise it, as far as that loses at most a point.
        embed: Whether it also has the output `features`.
        force: As for `audit`.
        options: Those of `Model.predict`, such as `calibrated=True`.
    """
    path, given = user_path(onnx), python_settings(keys)
    if given and not int8:
        raise UserError(f"{min(given)} is for the images that check --int8. Add that, or leave the key out.")
    if int8 and options.get("wanted_precision") is not None:
        raise UserError("--wanted-precision holds only for the model in floats. With --int8, give --reject-below.")
    file, card = OutputFile(path, "onnx", force), OutputFile(path.with_name(f"{path.stem}.card.md"), "markdown", force)
    from fastdg.model.export import Export, to_onnx  # ONNX is slow to import
    from fastdg.model.int8 import in_8_bits
    from fastdg.report import model_card

    model = _model(run).copy().float().cpu()
    content, outputs, difference = to_onnx(model, Options.of(options), embed)
    content, quantized = in_8_bits(model, content, given) if int8 else (content, None)
    exported = Export(path, card.path, outputs, difference, quantized)
    text = model_card.render(model.card, exported)
    file.write(content)
    card.write(text.encode(errors="backslashreplace"))
    return exported


def checks_labels(model: Model, paths: list[Path]) -> bool:
    root = model.card.keys.get("data.root")
    return not paths or bool(root and [path.resolve() for path in paths] == [Path(root).resolve()])


def _model(run: Trained) -> Model:
    return (run if isinstance(run, Model) else load(run.path if isinstance(run, Run) else run)).placed()


def _suspect_lines(suspects: list[Suspect]) -> Iterator[bytes]:
    yield csv_line(Suspect._fields)
    for path, label, suggested, doubt in suspects:
        yield csv_line([str(Path(path).absolute()), as_text_cell(label), as_text_cell(suggested), f"{doubt:.4f}"])
