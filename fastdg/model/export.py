"""ONNX, checked against the model before it is written."""

import json
import logging
import warnings

import onnxruntime
import torch
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from fastdg.common.errors import TrainingError, UserError, first_line
from fastdg.common.outputs import OutputFile
from fastdg.model.decision import Decider, Options
from fastdg.run.formats import MODEL_FORMAT
from fastdg.run.model_file import SavedClassifier
from fastdg.runtime.checks import trial_images

DESCRIBED = "classes", "image_size", "pixels", "fit", "multilabel", "pixel_range", "temperature", "thresholds"
TOLERANCES = {"logits": 1e-3, "confidences": 1e-2, "novelty": 5e-2}  # of the largest value, or of 1
LARGEST = 2**31 - 2**24  # bytes of weights: protobuf holds 2 GB in all


class _Exported(nn.Module):
    def __init__(self, model: SavedClassifier, options: Options) -> None:
        super().__init__()
        self.model, self.decider = model, Decider(model, options)
        self.is_plain = options._replace(are_flags=False) == Options() and not model.multilabel

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = self.decider(self.model.features(images))
        del outputs["probabilities"]
        return {"logits": outputs["logits"]} if self.is_plain else outputs


def export_onnx(model: SavedClassifier, out: OutputFile, options: Options) -> tuple[dict[str, list[int]], float]:
    """Gives each output's shape for one image, and the largest difference of onnxruntime's logits from the model's."""
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > LARGEST:
        raise UserError(f"{model.config.name} does not fit one ONNX file, which holds 2 GB.")
    network = _Exported(model, options).eval()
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
    difference = _compare(network, content)
    out.write(content)
    return shapes, difference


@torch.no_grad()
def _compare(network: _Exported, content: bytes) -> float:
    """Compares at batch sizes other than the traced one. Labels and flags may differ at a tie, so they are left out."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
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
