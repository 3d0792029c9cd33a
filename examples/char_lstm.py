"""Train an LSTM to predict the next character of a text, and let it write.

It prints the loss on a held-out part of the text, beside that of guessing from the characters' frequencies.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import track

import nn
import pycudnn
from command import launch, new_parser, positive, printable

DOCS = Path(__file__).parent.parent / "docs"
STEPS, BATCH = 32, 32
SHORTEST, LARGEST = 1000, 1 << 28


def read(path: Path) -> str:
    """UTF-8, or UTF-16 if it starts with a byte order mark. Every kind of line end becomes a newline."""
    with path.open("rb") as file:
        raw = file.read(LARGEST + 1)
    if len(raw) > LARGEST:
        raise ValueError(f"{path} is larger than {LARGEST >> 20} MiB")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16: {error.reason} at byte {error.start}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def network(characters: int, hidden: int) -> nn.Sequential:
    """From (T, N) characters to (T * N, characters) scores."""
    net = nn.Sequential().add(nn.LookupTable(characters, 64))
    net.add(nn.LSTM(64, hidden, 2, dropout=0.25, rememberStates=True))
    return net.add(nn.View(-1, hidden)).add(nn.Dropout(0.25)).add(nn.Linear(hidden, characters))


def restart(net: nn.Sequential) -> None:
    lstm: Any = net.get(1)
    lstm.resetStates()


def windows(codes: np.ndarray, put: Callable[[np.ndarray], Any]) -> list[Any]:
    """Cut the text into strands, and those into (STEPS + 1, strands) windows. Each goes on where the last ended."""
    strands = min(BATCH, len(codes) // (STEPS + 1))
    columns = put(codes[: len(codes) // strands * strands].reshape(strands, -1).T.copy())
    return [columns[start : start + STEPS + 1] for start in range(0, len(columns) - STEPS, STEPS)]


def train(net: nn.Sequential, criterion: nn.Criterion, batches: list[Any], updates: int) -> None:
    (parameters, gradients), config = net.getParameters(), {"learningRate": 3e-3, "alpha": 0.95}

    @nn.capture
    def step(window: Any) -> None:
        def feval(_: Any) -> tuple[Any, Any]:
            net.zeroGradParameters()
            loss = criterion.forward(net.forward(window[:-1]), window[1:])
            net.backward(window[:-1], criterion.backward(net.output, window[1:]))
            return loss, gradients.clip(-5, 5, out=gradients)

        nn.optim.rmsprop(feval, parameters, config)

    for update in track(range(updates), "Training"):
        if update % len(batches) == 0:
            restart(net)
        config["learningRate"] = 3e-3 * (1 - update / updates)
        step(batches[update % len(batches)])


def write(net: nn.Sequential, first: int, length: int, put: Callable[[np.ndarray], Any]) -> list[int]:
    random, codes = np.random.default_rng(0), [first]
    restart(net)
    for _ in range(length):
        scores = nn.numpy(net.forward(put(np.array([codes[-1:]]))))[0]
        codes.append(int(np.argmax(scores / 0.7 + random.gumbel(size=len(scores)))))  # at a temperature of 0.7
    return codes[1:]


def run(options: argparse.Namespace, gpu: bool) -> None:
    text = "\n".join(map(read, [options.data] if options.data else sorted(DOCS.glob("*.md"))))
    if len(text) < SHORTEST:
        raise ValueError(f"the text has {len(text)} characters, but at least {SHORTEST} are needed")
    alphabet, codes = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    training, held_out = np.split(codes.astype(np.int32), [len(codes) - min(len(codes) // 10, 100_000)])
    print(f"Data: {len(training):,} characters to train on, {len(held_out):,} held out, {len(alphabet)} different")

    nn.manualSeed(1)
    net, criterion = network(len(alphabet), options.hidden), nn.CrossEntropyCriterion()
    put: Any = pycudnn.asarray if gpu else np.asarray
    if gpu:
        net.cuda()
        criterion.cuda()
    train(net, criterion, windows(training, put), options.steps)

    restart(net.evaluate())
    loss = np.mean([float(criterion.forward(net.forward(w[:-1]), w[1:])) for w in windows(held_out, put)])
    counts = np.bincount(training, minlength=len(alphabet)) + 1
    guessing = -np.log2(counts / counts.sum())[held_out].mean()
    sample = "".join(map(chr, alphabet[write(net, training[0], 400, put)]))
    (options.out / "sample.txt").write_text(sample, encoding="utf-8")
    print(*map(printable, sample.split("\n")), sep="\n")
    print(f"Held-out bits per character: {loss / np.log(2):.2f}, against {guessing:.2f} from frequencies alone")
    print(f"Wrote {options.out / 'sample.txt'}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--data", type=Path, help="a text file (default: this project's manual)")
    parser.add_argument("--steps", type=positive, default=600, help="default: 600")
    parser.add_argument("--hidden", type=positive, default=128, help="the size of the state (default: 128)")
    launch(run, parser, arguments)


if __name__ == "__main__":
    main()
