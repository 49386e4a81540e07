"""An exported model's card, in the format of the Hugging Face Hub. model_card.md is its template."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from huggingface_hub import EvalResult, ModelCardData
from timm.models import get_pretrained_cfg

from fastdg.common.errors import listed
from fastdg.common.tables import TextTable
from fastdg.common.text import parse_json
from fastdg.config.schema import as_shape
from fastdg.config.spelling import data_name
from fastdg.report.html import template
from fastdg.report.machine_paths import shortener
from fastdg.report.text import escaped
from fastdg.run import ModelCard, Run
from fastdg.run.formats import ADAPTATION, MODEL_FILE

if TYPE_CHECKING:
    from fastdg.model.export import Export
    from fastdg.model.int8 import Int8

FORMS = {
    "int8": "compute in 8 bits",
    "stored_in_int8": "compute in floats from 8-bit weights",
    "float": "stay wholly in floats",
}
WANTED_SIZE = 0.4  # of fp32's


def render(card: ModelCard, export: "Export") -> str:
    run, data = Run(card.path.parent), data_name({"data.root": "unknown"} | card.keys)
    result = dict(run.result) if card.path.name == MODEL_FILE and run.is_finished else {}
    figures = dict(_figures(card, result))
    weights = {name: get_pretrained_cfg(name) for name in card.published or ()}
    licences = {name: (own and own.license) or "unknown" for name, own in weights.items()}
    header = ModelCardData(
        license=next(iter(licences.values())) if len({*licences.values()}) == 1 else "other" if licences else "unknown",
        library_name="onnx",
        pipeline_tag="image-classification",
        tags=["fastdg", "onnx", *["int8"] * bool(export.int8)],
        model_name=export.path.stem,
        eval_results=[
            EvalResult("image-classification", data, data, "accuracy", value, metric_name=f"fp32 accuracy on {name}")
            for name, value in figures.items()
        ]
        or None,
    )
    shorten = shortener([card.keys.get("data.root"), card.path.parent.absolute()])
    caveats = [each["text"] for each in result.get("caveats", ()) if each["kind"] != "saw_unlabelled"] or list(
        card.init_caveats.values()
    )
    return template("model_card.md", lambda text: escaped(shorten(text))).render(
        header=_AsItIs(header.to_yaml()),
        card=card,
        export=export,
        data=data,
        images=result.get("images"),
        shape=as_shape(card.image_size),
        classes=", ".join(card.classes),
        domains=listed(card.domains_seen),
        figures=figures,
        caveats=caveats,
        licences=licences,
        int8=export.int8 and _AsItIs(int8_table(export.int8).markdown()),
        int8_notes=list(int8_notes(export.int8)) if export.int8 else [],
    )


class _AsItIs(str):
    """Markup, which a template does not escape."""


def _figures(card: ModelCard, result: dict[str, Any]) -> Iterator[tuple[str, float]]:
    if result:
        yield "source validation" + " before retraining" * card.retrained, result["val_accuracy"]
        how = "the possibly seen domain" if card.saw_unlabelled else "the held-out domain"
        yield from ((f"{how} {name}", own) for name, own in result["target_by_domain"].items())
    with suppress(OSError, ValueError):  # the model's file may have been moved by itself
        if card.adapted and (measured := parse_json(card.path.with_name(ADAPTATION).read_bytes()).get("measured")):
            yield f"{measured['images']} random images of the new domain", measured["after"]["accuracy"]


def int8_table(found: "Int8") -> TextTable:
    names = {"images": "validation images", "views": "wider views of them"}
    rows = [
        ["size", *(f"{size / 1e6:.1f} MB" for size in found.size)],
        ["latency on the exporting CPU", *(f"{seconds * 1e3:.1f} ms" for seconds in found.latency)],
        *(
            [f"accuracy on {found.counts[name]} {names[name]}", *(f"{each:.1%}" for each in pair)]
            for name, pair in found.accuracy.items()
        ),
    ]
    return TextTable([["", "fp32", "int8"], *rows])


def int8_notes(found: "Int8") -> Iterator[str]:
    forms = ", ".join(f"{count} {FORMS[form]}" for form, count in found.layers.items() if count)
    yield f"Of its layers, {forms}." if forms else "It has no layer that is large enough to quantise."
    if (share := found.size[1] / found.size[0]) > WANTED_SIZE:
        why = "most of it is the graph itself and small tensors"
        if found.layers["float"]:
            why = "with more layers in 8 bits it loses over a point"
        yield f"The file has {share:.0%} of fp32's size, and not {WANTED_SIZE:.0%} or less, because {why}."
