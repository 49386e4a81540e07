"""ONNX, checked against the model before it is written."""

import json
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from fastdg.common.errors import TrainingError, UserError, first_line
from fastdg.model.decision import Decider, Options
from fastdg.model.int8 import Int8
from fastdg.model.quantize import session_of
from fastdg.run.formats import MODEL_FORMAT
from fastdg.run.model_file import SavedClassifier
from fastdg.runtime.checks import trial_images

DESCRIBED = "classes", "image_size", "pixels", "fit", "multilabel", "pixel_range", "temperature", "thresholds"
TOLERANCES = {"logits": 1e-3, "features": 1e-3, "confidences": 1e-2, "novelty": 5e-2}  # of the largest value, or of 1
LARGEST = 2**31 - 2**24  # bytes of weights: protobuf holds 2 GB in all


@dataclass(frozen=True)
class Export:
    """What was written.

    Attributes:
        path: The ONNX file.
        card: Its model card.
        outputs: Each output's shape for one image.
        difference: The largest difference of onnxruntime's fp32 logits from the model's.
        int8: What 8 bits have changed, or `None` without them.
    """

    path: Path
    card: Path
    outputs: dict[str, list[int]]
    difference: float
    int8: Int8 | None


class _Exported(nn.Module):
    def __init__(self, model: SavedClassifier, options: Options, embed: bool) -> None:
        super().__init__()
        self.model, self.decider, self.embed = model, Decider(model, options), embed
        self.is_plain = options._replace(are_flags=False) == Options() and not model.multilabel

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = self.decider(features := self.model.features(images))
        del outputs["probabilities"]
        outputs = {"logits": outputs["logits"]} if self.is_plain else outputs
        return outputs | {"features": features} if self.embed else outputs


def to_onnx(model: SavedClassifier, options: Options, embed: bool) -> tuple[bytes, dict[str, list[int]], float]:
    """Gives the file, and the `outputs` and the `difference` of `Export`."""
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > LARGEST:
        raise UserError(f"{model.config.name} does not fit one ONNX file, which holds 2 GB.")
    network = _Exported(model, options, embed).eval()
    shapes = {name: list(value.shape[1:]) for name, value in network(model.dummy_input()).items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                (trial_images(2, model.image_size) / 255,),
                input_names=["images"],
                output_names=list(shapes),
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        why = first_line(error.__cause__ or error)
        raise TrainingError(f"torch cannot export {model.config.name}: {why}.") from None
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    program.model.graph.inputs[0].doc_string = "RGB from 0 to 1, not from 0 to 255, and not normalised"
    described = {name: getattr(model, name) for name in DESCRIBED}
    described |= {"fastdg_format": MODEL_FORMAT, "input_range": [0, 1], "reject_below": network.decider.reject_below}
    program.model.metadata_props.update({name: json.dumps(own) for name, own in described.items() if own is not None})
    content = program.model_proto.SerializeToString()
    return content, shapes, _compare(network, content)


@torch.no_grad()
def _compare(network: _Exported, content: bytes) -> float:
    """Compares at batch sizes other than the traced one. Labels and flags may differ at a tie, so they are left out."""
    session = session_of(content)
    names = [output.name for output in session.get_outputs() if output.name in TOLERANCES]
    worst = 0.0
    for count in (1, 3):
        images = trial_images(count, network.model.image_size, seed=count) / 255
        expected = {name: value.numpy() for name, value in network(images).items()}
        for name, found in zip(names, session.run(names, {"images": images.numpy()}), strict=True):
            difference = float(abs(found - expected[name]).max())
            if not difference <= TOLERANCES[name] * max(1.0, abs(expected[name]).max()):
                problem = f"onnxruntime's values of `{name}` differ from the model's by {difference:.3g}"
                raise TrainingError(f"{problem}, so nothing is written.")
            worst = max(worst, difference if name == "logits" else 0)
    return worst
