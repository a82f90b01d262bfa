"""The optimized layers match plain PyTorch, and the published network learns."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_network import PlainNetwork
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

from bids_cad.classifiers import examples, published
from bids_cad.classifiers.convolutions import (
    MaskedConvolution,
    compute_same_padding,
    convolve_spectrally,
    pad_maps,
)
from bids_cad.classifiers.network import PUBLISHED, Architecture, Network, Stage
from bids_cad.classifiers.published import PublishedCnn, compute_batch_sizes
from bids_cad.disk_array import DiskArray, split_columns

# The `cnn` of saved models up to format 3.
UNPOOLED = Architecture(
    (Stage(8, (4, 4, 4), 4), Stage(16, (3, 3, 3), 2)), 1, (Stage(8, (3, 3, 3), 2),), (), False, 0
)


def generate_shapes(min_size, max_size):
    return st.tuples(*[st.integers(min_size, max_size)] * 3)


def assert_outputs_and_gradients_close(actual, expected, *inputs):
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)
    actual_gradients = torch.autograd.grad(actual, inputs, output_gradient)
    expected_gradients = torch.autograd.grad(expected, inputs, output_gradient)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=2e-3, rtol=1e-4)


@given(generate_shapes(1, 14), generate_shapes(1, 7), st.integers(1, 4), st.sampled_from([0.01, 0.3, 1]))
def test_the_masked_convolution_matches_conv3d(shape, kernel_size, stride, mask_density):
    torch.manual_seed(0)
    kernel_size = [max(size, stride) for size in kernel_size]
    mask = torch.rand(shape) < mask_density
    weight = torch.randn(3, *kernel_size, requires_grad=True)
    mask[-1, 0, -1] = True
    maps = torch.randn(2, *shape) * mask
    layer = MaskedConvolution(mask, kernel_size, stride)
    expected = functional.conv3d(
        pad_maps(maps[:, None], compute_same_padding(shape, kernel_size, stride)),
        weight[:, None],
        stride=stride,
    )
    assert_outputs_and_gradients_close(
        layer(maps[:, mask], weight)[:, layer.output_rows].mT, expected.flatten(2), weight
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(generate_shapes(1, 9), generate_shapes(1, 6))
def test_the_spectral_convolution_matches_conv3d(shape, kernel_size):
    torch.manual_seed(0)
    maps, weight = (torch.randn(size, requires_grad=True) for size in ((2, 4, *shape), (6, 2, *kernel_size)))
    expected = functional.conv3d(maps, weight, padding="same", groups=2)
    assert_outputs_and_gradients_close(convolve_spectrally(maps, weight, 2), expected, maps, weight)


def test_the_published_network_has_the_published_size():
    mask = torch.zeros(1, 182, 218, 182, dtype=torch.bool)
    mask[0, 90, 90, 90] = True
    network = Network(PUBLISHED, mask).eval()
    assert sum(weights.numel() for weights in network.parameters()) == 555_191
    assert [block.lattice.shape for block in (*network.stems, *network.tail[:2])] == [
        (22, 27, 22),
        (10, 13, 10),
        (4, 6, 4),
        (1, 2, 1),
    ]
    assert network.stems(torch.ones(1, 1)).shape == (1, 96, 10, 13, 10)


def collect_plain_tensors(plain, list_tensors):
    """Return `list_tensors` of each part of `plain` in the order of `Network`, stems concatenated."""
    stem_pairs = zip(list_tensors(plain.left_stem), list_tensors(plain.right_stem), strict=True)
    return [torch.cat(pair) for pair in stem_pairs] + list_tensors(plain.separable) + list_tensors(plain.tail)


def list_running_statistics(module):
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]


@pytest.mark.slow
def test_the_network_matches_the_plain_network_in_training_and_evaluation():
    torch.manual_seed(0)
    mask = torch.zeros(1, 121, 124, 122, dtype=torch.bool)
    mask[0, 20:70, :60, 50:] = torch.rand(50, 60, 72) < 0.7
    network = Network(PUBLISHED, mask)
    plain = PlainNetwork(flattened_width=16)
    X = torch.randn(4, *mask.shape) * mask
    for layer in (*network.modules(), *plain.modules()):
        if isinstance(layer, nn.Dropout):
            layer.p = 0
        elif isinstance(layer, nn.BatchNorm3d):
            # Negative scales test the channels in which pooling must select the minimum.
            nn.init.normal_(layer.weight)
    for parameter, plain_parameter in zip(
        network.parameters(),
        collect_plain_tensors(plain, lambda module: list(module.parameters())),
        strict=True,
    ):
        parameter.data.copy_(plain_parameter)

    actual = network(X[:, mask])
    expected = plain(X)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    (actual[0] + expected[0]).backward()
    expected_gradients = collect_plain_tensors(
        plain, lambda module: [weights.grad for weights in module.parameters()]
    )
    tolerance = 1e-4 * max(values.norm() for values in expected_gradients)
    for parameter, expected_gradient in zip(network.parameters(), expected_gradients, strict=True):
        # Batch norm cancels a bias, so the first convolution's bias has no gradient.
        gradient = 0 if parameter.grad is None else parameter.grad
        assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm() + tolerance
    torch.testing.assert_close(
        list_running_statistics(network),
        collect_plain_tensors(plain, list_running_statistics),
        atol=1e-4,
        rtol=1e-3,
    )
    with torch.no_grad():
        torch.testing.assert_close(network.eval().stems(X[:1, mask])[:, :48], plain.eval().left_stem(X[:1]))


@pytest.mark.slow
@given(generate_shapes(1, 40), st.sampled_from([UNPOOLED, PUBLISHED]))
def test_the_output_is_finite_for_any_grid_shape(shape, architecture):
    mask = torch.ones(1 if architecture.has_pooling else 2, *shape, dtype=torch.bool)
    assert Network(architecture, mask)(torch.randn(2, mask.numel())).isfinite().all()


@given(st.integers(2, 200))
def test_batches_have_six_rows_and_never_one(row_count):
    sizes = compute_batch_sizes(row_count)
    assert sum(sizes) == row_count
    assert set(sizes[:-1]) <= {6}
    assert 2 <= sizes[-1] <= 7


def make_maps_with_effect(
    row_count, map_count=2, shape=(40, 24, 16), region=np.s_[24:32, 4:12, 4:12], effect=-1
):
    """Return `X`, labels and a brain mask for noise maps. Each case has `effect` in `region` of map 0."""
    labels = np.arange(row_count) % 2 == 0
    X = np.random.default_rng(0).normal(size=(row_count, map_count, *shape)).astype(np.float32)
    X[labels, 0, *region] += effect
    return (16 * X.reshape(row_count, -1)).round() / 16, labels, np.ones((map_count, *shape), bool)


def test_a_stem_output_position_is_the_centre_of_its_receptive_field():
    mask = torch.ones(2, 30, 33, 40, dtype=torch.bool)
    network = Network(UNPOOLED, mask).eval()
    centres = []
    for axis, size in enumerate(mask.shape[1:]):
        coordinates = (
            torch.arange(size).view([-1 if other == axis else 1 for other in range(3)]).expand(mask.shape)
        )
        planes = torch.stack([coordinates == index for index in range(-1, size)]).flatten(1).float()
        activations = network.stems(planes)[:, :, 2, 2, 2]
        centres.append(np.flatnonzero((activations[1:] - activations[0]).abs().amax(1) > 1e-6).mean())
    assert centres == [origin + 2 * network.lattice.stride for origin in network.lattice.origin]


@pytest.mark.slow
def test_bfloat16_gives_nearly_the_loss_of_single_precision(monkeypatch):
    X, labels, brain_mask = make_maps_with_effect(6, 1, (32, 24, 16))
    losses = []
    for uses_bfloat16 in (False, True):
        monkeypatch.setattr(published, "should_train_in_bfloat16", lambda device, value=uses_bfloat16: value)
        epochs = PublishedCnn(brain_mask, brain_mask.ravel(), 0).iterate_epochs(X, labels, np.arange(6))
        losses.append(next(epochs).item())
        epochs.close()
    assert losses[0] != losses[1]
    assert losses[1] == pytest.approx(losses[0], abs=0.05)


def test_the_running_variance_of_a_small_mask_is_right_after_one_epoch():
    X, labels, brain_mask = make_maps_with_effect(12, 1, (32, 24, 16))
    feature_mask = np.arange(brain_mask.size) == brain_mask.size // 2
    model = PublishedCnn(brain_mask, feature_mask, 0)
    epochs = model.iterate_epochs(X, labels, np.arange(12))
    next(epochs)
    epochs.close()
    block = model.network_.stems[0]
    maps = torch.from_numpy(X * feature_mask).float().view(12, *brain_mask.shape).expand(-1, 2, -1, -1, -1)
    expected = block.convolution(pad_maps(maps, block.padding)).var((0, 2, 3, 4))
    assert (block.norm.running_var / expected).median().item() == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_the_published_network_learns_and_keeps_its_best_epoch():
    X, labels, brain_mask = make_maps_with_effect(84, 1, (32, 24, 16), np.s_[8:24, 4:20, 4:12], 2)
    train, validation, test = np.split(np.arange(84), [48, 64])
    # Flipped labels make the validation loss rise, which triggers early stopping.
    labels[validation[:6]] ^= True
    model = PublishedCnn(brain_mask, brain_mask.ravel(), 0).fit(X, labels, train, validation)
    assert roc_auc_score(labels[test], model.decision_function(X[test])) > 0.9
    assert len(model.losses_) == np.argmin(model.losses_) + 1 + published.PATIENCE
    assert min(model.train_losses_) < 0.7 * model.train_losses_[0]
    logits = model.decision_function(X[validation])
    assert np.logaddexp(0, np.where(labels[validation], -logits, logits)).mean() == pytest.approx(
        min(model.losses_), abs=1e-4
    )


@pytest.mark.slow
def test_examples_read_from_disk_train_the_same_network_as_those_in_memory(tmp_path, monkeypatch):
    X, labels, brain_mask = make_maps_with_effect(12, shape=(9, 8, 7), region=np.s_[:3, :3, :3])
    disk_array = DiskArray(tmp_path / "X", X.shape, np.int8, 2**-4)
    feature_mask = X[0] > 0
    disk_array[:] = X
    monkeypatch.setattr(published, "MAX_EPOCHS", 2)

    def train_and_score(source):
        network = PublishedCnn(brain_mask, feature_mask, 0)
        return network.fit(source, labels, np.arange(8), np.arange(8, 12)).decision_function(X)

    expected = train_and_score(X)
    monkeypatch.setattr(examples, "MAX_CACHE_BYTES", {"cpu": 0})
    np.testing.assert_array_equal(train_and_score(disk_array), expected)


@given(st.integers(1, 300_000), st.integers(0, 10**6))
def test_a_disk_array_returns_the_values_written_to_its_column_chunks(tmp_path_factory, column_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4, column_count)).astype(np.float32)
    row_indices = rng.integers(0, 4, 3)
    disk_array = DiskArray(tmp_path_factory.mktemp("array") / "X", X.shape)
    for column_chunk in reversed(split_columns(column_count)):
        disk_array[:, column_chunk] = X[:, column_chunk]
    np.testing.assert_array_equal(disk_array[row_indices], X[row_indices])
    np.testing.assert_array_equal(disk_array[1:3, column_count // 2 :], X[1:3, column_count // 2 :])
    disk_array.path.unlink()
