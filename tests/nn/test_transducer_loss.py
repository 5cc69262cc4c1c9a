"""The transducer's losses against torchaudio, transformers, and sums over every path."""

import pytest
import torch
from small import small_transducer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchaudio.functional import rnnt_loss
from transformers.loss.loss_tdt import tdt_loss

from harken.models.transducer import TransducerSpec
from harken.nn import fast
from harken.nn.transducer import Lattice, joiner
from harken.sequences import Packed, Padded

TDT = (0, 1, 2, 3, 4)
# Frames and tokens: an ordinary row, an empty text, more tokens than frames, and a single frame.
SIZES = [(23, 7), (9, 0), (3, 11), (1, 2), (1, 0)]


@pytest.fixture(params=["kernels", "plain torch"], autouse=True)
def back_end(request, monkeypatch):
    monkeypatch.setattr(fast.KERNELS, "on", request.param == "kernels")


def example(sizes=SIZES, vocab_size=10, scale=3):
    """Frames with NaN in their padding, and texts."""
    random = torch.Generator().manual_seed(0)
    frames = Padded.from_rows([scale * torch.randn(count, 16, generator=random) for count, _ in sizes])
    frames = frames.with_data(frames.data.masked_fill(~frames.mask[..., None], torch.nan).requires_grad_())
    return frames, Padded.from_rows([torch.randint(vocab_size, (n,), generator=random) for _, n in sizes])


def all_logits(model, frames, texts):
    heard = model.joiner.frame_projection(frames.grid())
    expected = model.joiner.prediction_projection(model.predictor(texts).data)
    return model.joiner.output((heard[:, :, None] + expected[:, None]).relu())


def with_gradients(model, frames, losses):
    """Rows count unequally, so that a gradient cannot come from the wrong one."""
    inputs = [frames.data, *model.joiner.parameters(), *model.predictor.parameters()]
    return losses, torch.autograd.grad(losses @ torch.linspace(1, 0.5, len(losses)), inputs)


def own(model, frames, texts):
    return with_gradients(model, frames, model.transducer_losses(frames, texts)["transducer"])


@pytest.mark.parametrize("predictor", ["stateless", "lstm"])
def test_rnnt_equals_torchaudios(predictor, monkeypatch):
    monkeypatch.setitem(joiner._VALUES_AT_A_TIME, "cpu", 16 * 50)  # Several chunks.
    model, (frames, texts) = small_transducer(predictor), example()
    lengths = frames.lengths.int(), texts.lengths.int()
    losses = rnnt_loss(all_logits(model, frames, texts), texts.data.int(), *lengths, reduction="none")
    expected = with_gradients(model, frames, losses)
    torch.testing.assert_close(own(model, frames, texts), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("durations", "sigma"), [(TDT, 0.0), (TDT, 0.05), ((0, 1, 3), 0.0)])
def test_tdt_equals_transformers(durations, sigma):
    model, (frames, texts) = small_transducer(durations=durations, sigma=sigma), example()
    logits = all_logits(model, frames, texts).split([11, len(durations)], -1)
    losses = tdt_loss(*logits, texts.data, frames.lengths, texts.lengths, 10, durations, sigma, "none")
    expected = with_gradients(model, frames, losses)
    torch.testing.assert_close(own(model, frames, texts), expected, atol=1e-4, rtol=1e-5)


def every_path(logits, text, durations, allowed=lambda frame, position: True):
    """The negative log-likelihood of one row, path by path."""
    classes, lasting = logits[..., :11].log_softmax(-1), logits[..., 11:].log_softmax(-1)

    def paths(frame, position, score):
        if frame >= len(logits) or not allowed(frame, position):
            return
        here = classes[frame, position]
        steps = list(zip(durations, lasting[frame, position], strict=True))
        for frames, chance in steps or [(1, 0)]:
            if frames and (frame + frames, position) == (len(logits), len(text)):
                yield score + here[10] + chance
            elif frames:
                yield from paths(frame + frames, position, score + here[10] + chance)
        for frames, chance in (steps or [(0, 0)]) if position < len(text) else ():
            yield from paths(frame + frames, position + 1, score + here[text[position]] + chance)

    return -torch.stack(list(paths(0, 0, 0))).logsumexp(0)


@pytest.mark.parametrize("durations", [(), (0, 1, 2)])
def test_the_exact_loss_is_the_sum_over_every_path(durations):
    model, (frames, texts) = small_transducer(durations=durations), example([(4, 2), (4, 0), (2, 4), (1, 1)])
    rows = zip(all_logits(model, frames, texts), frames.lengths, texts.rows(), strict=True)
    losses = torch.stack([every_path(logits[:count], text, durations) for logits, count, text in rows])
    expected = with_gradients(model, frames, losses)
    torch.testing.assert_close(own(model, frames, texts), expected, atol=1e-4, rtol=1e-5)


def band_of(model, frames, texts):
    labels = Packed(torch.cat([torch.tensor([*text, 10]) for text in texts.rows()]), texts.lengths + 1)
    return model.simple_joiner(frames.pack(), model.predictor(texts).pack(), labels, model.spec.prune_range)[
        1
    ]


@pytest.mark.parametrize("durations", [(), (0, 1, 2)])
def test_the_pruned_loss_is_the_sum_over_the_paths_in_its_band(durations):
    model = small_transducer(durations=durations, loss="pruned", prune_range=2)
    frames, texts = example([(5, 2)])
    band = band_of(model, frames, texts)
    kept = set(zip(band.times.tolist(), band.positions.tolist(), strict=True))
    assert len(kept) == 5 * 2
    loss = every_path(all_logits(model, frames, texts)[0], texts.data[0], durations, lambda *at: at in kept)
    expected = with_gradients(model, frames, loss[None])
    torch.testing.assert_close(own(model, frames, texts), expected, atol=1e-4, rtol=1e-5)


def test_the_simple_loss_is_an_rnnt_on_added_logits(monkeypatch):
    monkeypatch.setattr("harken.nn.transducer.pruning._TEXT_ONLY_SHARE", 0)
    model, (frames, texts) = small_transducer(loss="pruned", simple_weight=1), example(scale=1)
    heard = model.simple_joiner.frame_output(frames.grid())
    logits = heard[:, :, None] + model.simple_joiner.prediction_output(model.predictor(texts).data)[:, None]
    expected = rnnt_loss(
        logits, texts.data.int(), frames.lengths.int(), texts.lengths.int(), reduction="none"
    )
    results = [model.transducer_losses(frames, texts)["simple"], expected]
    inputs = [frames.data, *model.simple_joiner.parameters()]
    torch.testing.assert_close(
        *((losses, torch.autograd.grad(losses.sum(), inputs)) for losses in results), atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("durations", [(), TDT])
def test_pruning_only_loses_paths_and_always_leaves_one(durations):
    """Frames this large make the simple joiner sure of itself, and its alignments abrupt."""
    frames, texts = example([*SIZES, (40, 39), (30, 60), (60, 25)], scale=100)

    def losses(**settings):
        model = small_transducer(durations=durations, **settings)
        return model.transducer_losses(frames, texts)["transducer"]

    exact, narrow = losses(), losses(loss="pruned", prune_range=2)
    torch.testing.assert_close(losses(loss="pruned", prune_range=61), exact)
    assert narrow.isfinite().all()
    assert (narrow >= exact - 1e-3).all()
    assert (narrow > exact + 1).any()


def test_a_monotonic_transducer_sums_its_paths_and_keeps_some_when_pruned():
    model, (frames, texts) = small_transducer(durations=(1,)), example([(5, 2), (4, 0), (4, 3)])
    rows = zip(all_logits(model, frames, texts), frames.lengths, texts.rows(), strict=True)
    losses = torch.stack([every_path(logits[:count], text, (1,)) for logits, count, text in rows])
    torch.testing.assert_close(
        own(model, frames, texts), with_gradients(model, frames, losses), atol=1e-4, rtol=1e-5
    )
    frames, texts = example([(40, 39), (30, 20), (60, 25), (1, 0)], scale=100)
    exact = model.transducer_losses(frames, texts)["transducer"]
    pruned = small_transducer(durations=(1,), loss="pruned", prune_range=2).transducer_losses(frames, texts)
    assert torch.stack(list(pruned.values())).isfinite().all()
    assert (pruned["transducer"] >= exact - 1e-2).all()
    assert model.reject_reason(640 * 5 + 240, [1] * 5).reason == "text_too_long"
    assert model.reject_reason(640 * 5 + 240, [1] * 4) is None


def test_the_band_follows_a_sharp_alignment():
    model, text = small_transducer(loss="pruned", prune_range=3), torch.arange(8)
    spoken_at = torch.tensor([1, 2, 3, 4, 25, 26, 27, 38])
    classes = torch.full((40,), 10).index_put((spoken_at,), text)
    with torch.no_grad():
        model.simple_joiner.frame_output.weight.copy_(30 * torch.eye(11, 16))
    band = band_of(model, Padded.from_rows([torch.eye(16)[classes]]), Padded.from_rows([text]))
    kept = set(zip(band.times.tolist(), band.positions.tolist(), strict=True))
    assert {(frame, int((spoken_at < frame).sum())) for frame in range(40)} <= kept
    assert {(frame, int((spoken_at <= frame).sum())) for frame in range(40)} <= kept


@pytest.mark.parametrize("loss", ["exact", "pruned"])
@pytest.mark.parametrize("durations", [(), TDT])
def test_a_rows_loss_is_the_same_alone_and_nearly_so_in_bf16(durations, loss):
    model, (frames, texts) = small_transducer("lstm", durations=durations, loss=loss), example()
    losses, gradients = own(model, frames, texts)
    rows = zip(frames.rows(), texts.rows(), strict=True)
    alone = [model.transducer_losses(*(Padded.from_rows([part]) for part in row)) for row in rows]
    torch.testing.assert_close(torch.cat([each["transducer"] for each in alone]), losses)
    with torch.autocast("cpu", torch.bfloat16):
        halved = model.transducer_losses(frames, texts)["transducer"]
    torch.testing.assert_close(halved, losses, rtol=0.02, atol=0.02)
    for rough, fine in zip(with_gradients(model, frames, halved)[1], gradients, strict=True):
        assert (rough - fine).norm() < 0.15 * fine.norm()


@pytest.mark.parametrize("durations", [(), TDT])
def test_a_nan_reaches_its_own_rows_loss_alone(durations):
    model, (frames, texts) = small_transducer(durations=durations, loss="pruned"), example()
    frames.data.detach()[0, 4, 0] = torch.nan
    assert model.transducer_losses(frames, texts)["transducer"].isnan().tolist() == [True, *[False] * 4]


def test_every_path_of_a_long_row_writes_each_token_once():
    frames, labels = (Packed(torch.zeros(n, dtype=torch.int64), torch.tensor([n])) for n in (600, 201))
    lattice = Lattice(frames, labels)
    scores = -20 * torch.rand(len(lattice.rows), 2, generator=torch.Generator().manual_seed(0))
    written = torch.zeros(201).index_add(0, lattice.positions, lattice.losses(scores)[1][:, 1, 0])
    torch.testing.assert_close(written[:200], torch.ones(200), atol=1e-5, rtol=0)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize("loss", ["exact", "pruned"])
def test_no_tensor_has_frames_by_tokens_by_vocabulary(loss, monkeypatch):
    monkeypatch.setitem(joiner._VALUES_AT_A_TIME, "cpu", 2**15)
    model, (frames, texts) = small_transducer(vocab_size=500, loss=loss), example([(60, 40)], 500)
    with Largest() as largest:
        sum(model.transducer_losses(frames, texts).values()).backward()
    assert 60 * 41 < largest.size <= 2**15


@pytest.mark.parametrize("settings", [{"durations": [1, 2]}, {"durations": [0, 1, 1]}, {"sigma": 0.05}])
def test_durations_that_cannot_work_are_refused(settings):
    with pytest.raises(ValueError, match=r"\[0,1,2,3,4\]"):
        TransducerSpec(**settings)
