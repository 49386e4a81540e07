"""A piece of a classifier that passes for a whole one, so that it can be fused, quantised and tried as one is."""

from torch import Tensor, nn

from fastdg.models.classifier import Classifier


class Part(Classifier):
    """It has the model's very weights. Its input is whatever the piece takes, and `example` is a few rows of that."""

    example: Tensor

    def __init__(self, model: Classifier, piece: nn.Module, example: Tensor, with_head: bool) -> None:
        nn.Module.__init__(self)
        self.config, self.classes, self.image_size = model.config, model.classes, model.image_size
        self.backbone = piece
        self.head = model.head if with_head else nn.Identity()  # type: ignore[assignment]
        self.register_buffer("example", example, persistent=False)
        self.eval()

    def features(self, images: Tensor) -> Tensor:
        output = self.backbone(images)
        features: Tensor = output[0] if isinstance(output, tuple) else output
        return features

    def dummy_input(self) -> Tensor:
        return self.example[:1].float().clone()

    def trial_input(self, count: int) -> Tensor:
        return self.example[[row % len(self.example) for row in range(count)]]
