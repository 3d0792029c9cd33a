"""Whole PyTorch nets: the awkward ones, and with NN_ZOO=1 the benchmark's too."""

import os

import pytest
import torch

import awkward

ZOO = ["resnext50", "densenet121", "googlenet", "regnet-y-1.6gf", "mobilenet-v2", "mobilenet-v3", "efficientnet-b0"]
ZOO += ["convnext-t", "unet", "esrgan", "diffusion"]
slow = pytest.mark.skipif("NN_ZOO" not in os.environ, reason="takes minutes: set NN_ZOO=1")
NETS = [*awkward.CASES, *(pytest.param(name, marks=slow) for name in ZOO)]


def case(name):
    """The model, and the shapes of its inputs. The zoo's are small."""
    if name in awkward.CASES:
        make, shapes = awkward.CASES[name]
        return make(), shapes
    pytest.importorskip("torchvision")
    from benchmarks import zoo

    torch.manual_seed(0)
    make, shape = zoo.NETS[name]
    return make(), [(4, 3, 64, 64) if shape[-1] == 224 else (2, 3, 32, 32) if name == "unet" else (2, 3, 8, 8)]
