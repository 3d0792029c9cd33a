"""ResNet-18 on one image, in NumPy beside PyTorch on the CPU."""

import numpy as np

import nn
from benchmarks.measure import Result, check, time_us
from resnet_model import DEPTHS, resnet


def case(peers: bool) -> Result:
    net, x = resnet(*DEPTHS[18], size=224).evaluate(), nn.normal(np.empty((1, 3, 224, 224), np.float32))
    result = Result(time_us(lambda: net.forward(x), lambda: None, steps=2), 0.0)
    if peers:
        import torch

        from benchmarks.torch_twin import twin

        peer, image = twin(net).eval(), torch.from_numpy(x)
        with torch.inference_mode():
            check("ours", net.output, peer(image).numpy(), 1e-4)
            result.peers_us["torch-cpu"] = time_us(lambda: peer(image), lambda: None, steps=2)
    return result
