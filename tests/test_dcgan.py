"""The DCGAN, from its arithmetic to the demo's pictures."""

import gc
import gzip
import struct

import numpy as np
import pytest
from PIL import Image

import dcgan
import nn
import pycudnn
from dcgan_model import NOISE, Trainer, discriminator, generator
from helpers import close, normal
from image_data import FASHION_MNIST, load_images


def torch7_adam(torch, parameters, state):
    """PyTorch adds epsilon after the correction for bias, and Torch7 before. This scales it to match."""
    if not state:
        state.update(t=0, adam=torch.optim.Adam(parameters, 2e-4, (0.5, 0.999)))
    state["t"] += 1
    state["adam"].param_groups[0]["eps"] = 1e-8 / (1 - 0.999 ** state["t"]) ** 0.5
    state["adam"].step()


@pytest.mark.parametrize("wrap", [lambda step: step, nn.capture], ids=["plain", "captured"])
def test_ten_steps_in_float64_follow_pytorch(wrap, device, rng):
    torch = pytest.importorskip("torch")
    from benchmarks.torch_twin import twin

    nets = [make(64, 3, 4).double() for make in (generator, discriminator)]
    netG, netD = map(twin, nets)
    step, stateG, stateD = wrap(Trainer(*map(device.move, nets), device.move(nn.BCECriterion().double())).step), {}, {}

    def judge(images, label):
        verdict = netD(images)
        return torch.nn.functional.binary_cross_entropy(verdict, torch.full_like(verdict, label))

    for _ in range(10):
        real, noise = rng.uniform(-1, 1, (4, 3, 64, 64)), rng.standard_normal((4, NOISE, 1, 1))
        fake = netG(torch.tensor(noise))
        netD.zero_grad()
        (lossD := judge(torch.tensor(real), 1) + judge(fake.detach(), 0)).backward()
        torch7_adam(torch, netD.parameters(), stateD)
        netG.zero_grad()
        (lossG := judge(fake, 1)).backward()
        torch7_adam(torch, netG.parameters(), stateG)
        close(step(device.put(real), device.put(noise)), [lossD.item(), lossG.item()], 1e-9)
    for ours, theirs in zip(nets, (netG, netD)):
        close(ours.parameters()[0], [parameter.detach().numpy() for parameter in theirs.parameters()], 1e-9)
        close(
            ours.get(3 if ours is nets[1] else 1).running_var,
            theirs[3 if ours is nets[1] else 1].running_var.numpy(),
            1e-9,
        )


def test_dcgan_torchs_order(device, rng):
    """Forward, backward, update, then updateGradInput with no new forward: old activations, new weights."""
    torch = pytest.importorskip("torch")
    from benchmarks.torch_twin import twin

    net = discriminator(16, 3, 4).double()
    peer, images = twin(net), torch.tensor(rng.standard_normal((4, 3, 16, 16)), requires_grad=True)
    first, second = rng.standard_normal((2, 4, 1))
    verdict = peer(images)
    verdict.backward(torch.tensor(first), retain_graph=True)
    for parameter in peer.parameters():
        parameter.data -= 0.1 * parameter.grad  # behind autograd's back, as Torch7 would
    (want,) = torch.autograd.grad(verdict, images, torch.tensor(second))

    net, x = device.move(net), device.put(images.detach().numpy())
    net.forward(x)
    net.backward(x, device.put(first))
    net.updateParameters(0.1)
    close(net.updateGradInput(x, device.put(second)), want.numpy(), 1e-11, floor=0)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda step: step, nn.capture], ids=["plain", "captured"])
def test_device_memory_is_flat_over_2000_steps(wrap, rng):
    nets = [make(16, 3, 8).cuda().autocast("bfloat16") for make in (generator, discriminator)]
    step, real = wrap(Trainer(*nets, nn.BCECriterion().cuda()).step), np.tanh(normal(rng, 16, 3, 16, 16))
    readings = []
    gc.collect()
    for index in range(2000):
        losses = step(pycudnn.asarray(real), nn.normal(pycudnn.empty((16, NOISE, 1, 1))))
        if index % 100 == 99:
            assert np.isfinite(nn.numpy(losses)).all()
            stats = pycudnn.memory_stats()
            readings.append((stats.used, stats.reserved))
    assert set(readings) == {readings[0]}


def idx(array, kind=8):
    return struct.pack(f">HBB{array.ndim}I", 0, kind, array.ndim, *array.shape) + array.tobytes()


def test_the_demo_writes_both_pictures(device, tmp_path, capsys):
    (tmp_path / "few").write_bytes(idx(load_images(FASHION_MNIST, 28)[:20, 0]))
    where = "gpu" if device.gpu else "cpu"
    dcgan.main(["--data", str(tmp_path / "few"), "--steps", "4", "--device", where, "--out", str(tmp_path / "new")])
    assert f"Device: {where.upper()}" in capsys.readouterr().out
    for name in "samples.png", "loss.png":
        assert np.asarray(Image.open(tmp_path / "new" / name)).std() > 1


def test_the_shipped_images():
    images = load_images(FASHION_MNIST, 28)
    assert images.shape == (5000, 1, 28, 28) and images.mean() / 255 == pytest.approx(0.286, abs=0.005)


def test_pictures_as_people_save_them(tmp_path, rng):
    pixels = rng.integers(256, size=(8, 8), dtype=np.uint8)
    grey, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    (tmp_path / "ünter ordner").mkdir()
    grey.save(tmp_path / "plain.png")
    grey.convert("RGB").save(tmp_path / "ünter ordner" / "LOUD.BMP")
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    grey.convert("P").save(tmp_path / "palette.png")
    grey.convert("CMYK").save(tmp_path / "print.tif")
    grey.rotate(90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.pad(pixels, ((0, 0), (4, 4)))).save(tmp_path / "wide.png")
    for junk in "._plain.png", "Thumbs.db", "notes.txt":
        (tmp_path / junk).write_text("not a picture")
    np.testing.assert_array_equal(load_images(tmp_path, 8), np.broadcast_to(pixels, (8, 1, 8, 8)))
    Image.new("RGB", (5, 9), "red").save(tmp_path / "z.jpg")
    assert load_images(tmp_path, 16).shape == (9, 3, 16, 16)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(3, 8, 8), (3, 8, 8, 1), (3, 8, 8, 3)])
def test_idx_files(pack, shape, tmp_path, rng):
    pixels = rng.integers(256, size=shape, dtype=np.uint8)
    (tmp_path / "images").write_bytes(pack(idx(pixels)))
    np.testing.assert_array_equal(load_images(tmp_path / "images", 8), np.moveaxis(pixels.reshape(3, 8, 8, -1), -1, 1))


GOOD = idx(np.zeros((2, 4, 4), np.uint8))


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("file", b"", "neither an IDX file nor a folder"),
        ("file", b"<html>", "neither an IDX file nor a folder"),
        ("file", GOOD[:-1], "cut short"),
        ("file", GOOD[:9], "cut short"),
        ("file", gzip.compress(GOOD)[:-9], "cut short"),
        ("file", idx(np.zeros(5, np.uint8)), "labels, perhaps"),
        ("file", idx(np.zeros((1, 2, 2), ">f4"), 0x0D), "type 0x0d"),
        ("file", struct.pack(">4I", 0x803, 2**31, 99, 99), "the limit is 4 GiB"),
        ("folder/\x1b[2Jbroken.png", b"\x89PNG", r"\\x1b\[2Jbroken.png cannot be read as a picture"),
        ("folder/notes.txt", b"", "holds no pictures"),
    ],
    ids=range(10),
)
def test_bad_data_is_named(name, content, text, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=text):
        dcgan.main(["--device", "cpu", "--data", str(tmp_path / name.split("/")[0]), "--out", str(tmp_path)])
