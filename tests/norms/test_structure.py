"""Where IBN-Net puts instance norm."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.testing.networks import as_if_trained


def test_ibn_a_splits_each_blocks_first_norm_in_stages_1_to_3():
    layers = mnorm.convert(torchvision.models.resnet18(), "ibn_a").layers()
    split = {name: layer.instance_channels for name, layer in layers.items() if layer.instance_channels}
    assert split == {f"layer{stage}.{block}.bn1": 16 * 2**stage for stage in (1, 2, 3) for block in (0, 1)}


@pytest.mark.parametrize("build", [torchvision.models.resnet18, lambda: timm.create_model("resnet26")])
def test_ibn_b_normalizes_the_stem_and_two_residual_sums(build):
    resnet, images = as_if_trained(build()).eval().double(), torch.randn(2, 3, 32, 32).double()
    network = mnorm.convert(resnet, "ibn_b")

    def last_block(block, maps):
        inner = block.bn2(block.conv2(block.bn1(block.conv1(maps)).relu()))
        inner = block.bn3(block.conv3(inner.relu())) if hasattr(block, "bn3") else inner
        return nn.functional.instance_norm(inner + maps).relu()

    maps = nn.functional.instance_norm(resnet.conv1(images), weight=resnet.bn1.weight, bias=resnet.bn1.bias)
    maps = resnet.maxpool(maps.relu())
    for stage in (resnet.layer1, resnet.layer2):
        maps = last_block(stage[1], stage[0](maps))
    assert_close(network(images), resnet.fc(resnet.layer4(resnet.layer3(maps)).mean((2, 3))))
