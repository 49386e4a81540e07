"""Backbones for the tests that compile, where each further block costs seconds and is more of the same."""

from timm.models import register_model, resnet, vision_transformer

SHALLOW_VIT, SHALLOW_RESNET = "shallow_vit", "shallow_resnet"


@register_model
def shallow_vit(pretrained=False, **options):
    return vision_transformer.test_vit(pretrained, depth=2, img_size=32, dynamic_img_size=False, **options)


@register_model
def shallow_resnet(pretrained=False, **options):
    """A basic block and a bottleneck. Its last two stages are empty."""
    blocks = [resnet.BasicBlock, *[resnet.Bottleneck] * 3]
    return resnet.test_resnet(pretrained, block=blocks, layers=(1, 1, 0, 0), channels=(32, 16, 16, 16), **options)
