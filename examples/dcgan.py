"""Train a DCGAN, then write a grid of its samples and a plot of its losses.

On a GPU it is the full 64x64 net, in bfloat16 and as a CUDA graph. Without one it is a smaller net in NumPy.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

import nn
import pycudnn
from command import launch, new_parser, positive
from dcgan_model import NOISE, Trainer, discriminator, generator
from drawing import save_grid, save_plot
from image_data import FASHION_MNIST, load_images


class Plan(NamedTuple):
    size: int
    width: int
    batch: int
    steps: int


GPU_PLAN = Plan(size=64, width=64, batch=128, steps=5000)
CPU_PLAN = Plan(size=32, width=16, batch=32, steps=5000)


def batches(images: np.ndarray, size: int, seed: int) -> Iterator[np.ndarray]:
    """Shuffled epochs, end to end, so that every batch is full even if there are few images."""
    random, order = np.random.default_rng(seed % 2**64), np.empty(0, int)
    while True:
        while len(order) < size:
            order = np.concatenate([order, random.permutation(len(images))])
        yield images[order[:size]]
        order = order[size:]


def train(step: Callable[[Any], Any], data: Iterator[Any], steps: int, seconds: float) -> np.ndarray:
    """The two losses of each step. Ctrl-C ends the training early."""
    losses: list[Any] = []
    columns = TextColumn("Training"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    start = time.monotonic()
    with Progress(*columns, TextColumn("{task.description}")) as progress:
        task = progress.add_task("choosing algorithms", total=1.0)
        try:
            done = 0.0
            while done < 1:
                losses.append(step(next(data)))
                done = max(len(losses) / steps, (time.monotonic() - start) / seconds)
                if len(losses) % 25 == 1 or done >= 1:  # reading a loss waits for the GPU
                    lossD, lossG = map(float, losses[-1])
                    progress.update(
                        task, completed=done, description=f"step {len(losses)}  D {lossD:.2f}  G {lossG:.2f}"
                    )
        except KeyboardInterrupt:
            if not losses:
                raise
    print(f"{len(losses)} steps in {time.monotonic() - start:.1f} s")
    return np.array(nn.numpy(losses))


def run(options: argparse.Namespace, gpu: bool) -> None:
    plan = GPU_PLAN if gpu else CPU_PLAN
    images = load_images(options.data, plan.size)
    print(
        f"Data: {len(images)} images, {images.shape[1]}x{plan.size}x{plan.size}"
        + ("" if gpu else ", for a smaller net")
    )

    nn.manualSeed(options.seed)
    netG, netD = (make(plan.size, images.shape[1], plan.width) for make in (generator, discriminator))
    criterion = nn.BCECriterion()
    if gpu:
        for part in netG, netD, criterion:
            part.cuda().autocast("bfloat16")
    put: Callable[[np.ndarray], Any] = pycudnn.asarray if gpu else np.asarray
    trainer = Trainer(netG, netD, criterion, real_label=0.9)  # a soft label keeps the discriminator from winning
    noise = put(np.empty((plan.batch, NOISE, 1, 1), np.float32))

    @nn.capture
    def step(pixels: Any) -> tuple[Any, Any]:
        return trainer.step(pixels.astype(np.float32) / 127.5 - 1, nn.normal(noise))

    steps = options.steps or (sys.maxsize if options.seconds else plan.steps)
    seconds = options.seconds or (float("inf") if options.steps else 60)
    losses = train(step, map(put, batches(images, plan.batch, options.seed)), steps, seconds)

    # As in dcgan.torch, samples are normalised by their own batch's statistics.
    samples = netG.forward(nn.normal(put(np.empty((60, NOISE, 1, 1), np.float32))))
    save_grid(nn.numpy(samples), 12, options.out / "samples.png")
    save_plot({"generator": losses[:, 1], "discriminator": losses[:, 0]}, "DCGAN losses", options.out / "loss.png")
    print(f"Wrote {options.out / 'samples.png'} and {options.out / 'loss.png'}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=FASHION_MNIST, help="a folder of pictures or an IDX file (default: Fashion-MNIST)")
    add("--steps", type=positive, help="stop after this many steps (default: 5000, or a minute if that is sooner)")
    add("--seconds", type=positive, help="stop after this long")
    add("--seed", type=int, default=1)
    launch(run, parser, arguments)


if __name__ == "__main__":
    main()
