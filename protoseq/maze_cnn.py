"""The paper's CNN and the linear layer after it, computed only where images of a maze differ.

Three 2x2 convolutions see a 4x4 patch at each place of an image. A maze's image differs from the
bare map in three cells, so most places of a batch show the map's own patch, and the others show few
different ones. So the CNN runs once on each patch, the linear layer once on each pair of a place
and a patch, and every image adds up the pairs that it has. Features that the last ReLU has silenced
are skipped.

`quick_cnn` only reads the layers that it is given, at each call. It keeps nothing of them.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from mazes.observations import GRID_COLOURS

_SMALLEST_BATCH = 16  # below it, the plain layers are as quick
_MOST_MARKS = 4  # cells in which an image differs from the map, on average
_BLOCK = 32  # outputs of the linear layer that are computed at a time, to stay in the cache

# A patch is a number, with three bits for the colour of each of its 4x4 cells.
_SHIFTS = 3 * np.arange(16, dtype=np.int64).reshape(4, 4)
_QUARTER = (7 << _SHIFTS[:3, :3]).sum()  # the 3x3 cells that the second convolution sees at once
_WINDOWS = sliding_window_view(_SHIFTS[:3, :3], (2, 2)).reshape(4, 4)  # and the first, within those


def quick_cnn(cnn: nn.Module, mlp: nn.Module, obs: Tensor, *others: Tensor) -> Tensor:
    """`mlp(torch.cat([cnn(obs.float()), *others], dim=1))`, with its values and its gradients.

    It is several times as quick for a batch of one maze's images on a CPU. Any other input, any
    other layers, and layers with hooks are computed by that very line.
    """
    pairs = _find_pairs(obs) if _is_quick(cnn, mlp, obs) else None
    if pairs is None:
        features = cnn(obs.float())
        return mlp(torch.cat([features, *others], dim=1) if others else features)

    first, *later = mlp.children()
    rest = torch.cat([obs.new_empty(len(obs), 0, dtype=torch.float32), *others], dim=1)
    features, live = _features(cnn, pairs)
    hidden = _OfImages.apply(features, first.weight, rest.detach(), live, pairs)
    hidden = hidden + _OfRest.apply(rest, first.weight)
    if first.bias is not None:
        hidden = hidden + first.bias
    for layer in later:
        hidden = layer(hidden)
    return hidden


# --- Whether these are the paper's layers ---


def _is_quick(cnn: Any, mlp: Any, obs: Tensor) -> bool:
    if obs.ndim != 4 or len(obs) < _SMALLEST_BATCH or obs.shape[1] != 3:
        return False
    if not obs.is_cpu or obs.dtype != torch.uint8:
        return False
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if type(cnn) is not nn.Sequential or type(mlp) is not nn.Sequential:
        return False
    skipped: list[Any] = [*cnn, mlp[0]]
    if list(map(type, skipped)) != [*[nn.Conv2d, nn.ReLU] * 3, nn.Flatten, nn.Linear]:
        return False
    if any(map(_is_watched, [cnn, mlp, *skipped])) or len(list(mlp.children())) != len(mlp):
        return False
    *layers, flatten, linear = skipped
    forms = {(c.kernel_size, c.stride, c.padding, c.dilation, c.groups) for c in layers[::2]}
    is_papers = forms == {((2, 2), (1, 1), (0, 0), (1, 1), 1)} and flatten.start_dim == 1
    return is_papers and linear.weight.dtype == torch.float32 and linear.out_features % 2 == 0


def _is_watched(layer: nn.Module) -> bool:
    """Whether calling this layer does more than the `forward` of its class."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    own = any(getattr(layer, name) for name in hooks)
    shared = any(getattr(nn.modules.module, f"_global{name}") for name in hooks)
    return own or shared or "forward" in vars(layer)


# --- A batch of images as pairs of a place and a patch ---


class _Pairs(NamedTuple):
    """The pairs are sorted by place. Image 0 is the bare map, which has a pair at every place."""

    pixels: Tensor  # of each 3x3 quarter of a patch: [quarters * 4 windows, 3 channels * 4 cells]
    quarters: Tensor  # the four of each patch
    patch: Tensor  # of each pair
    bare_patch: Tensor  # the map's at that place; for the map's own pairs, one past the last patch
    place: np.ndarray  # of each pair
    by_image: tuple[Tensor, Tensor]  # the pairs of each image, as `embedding_bag` takes them
    by_pair: tuple[Tensor, Tensor]  # and the images of each pair


def _find_pairs(images: Tensor) -> _Pairs | None:
    """None, unless these are images of one map with a few marks each."""
    return _pairs_of(images.numpy().tobytes(), tuple(images.shape))


@lru_cache(2)  # several networks see a batch's observations, and its next observations
def _pairs_of(content: bytes, shape: tuple[int, ...]) -> _Pairs | None:
    batch, _, height, width = shape
    images = np.frombuffer(content, np.uint8).reshape(batch, 3, -1)
    bare = images[images[:, 0].argmin(0), :, np.arange(height * width)]  # marks have higher codes
    differs = (images != bare.T).any(1)
    image, cell = np.divmod(np.flatnonzero(differs), height * width)
    if len(cell) > _MOST_MARKS * batch:
        return None
    is_colour = (np.concatenate([bare, images[image, :, cell]])[:, None] == GRID_COLOURS).all(2)
    if not is_colour.any(1).all():
        return None
    bare_colour, mark_colour = np.split(is_colour.argmax(1), [len(bare)])

    # How the marks change the patch at each place that sees them. One more place stands for none.
    cells = np.arange(height * width).reshape(height, width)
    cells_at = sliding_window_view(cells, (4, 4)).reshape(-1, 16)
    places = len(cells_at)
    seen_from = np.full((cells.size, 16), places)
    seen_from[cells_at, np.arange(16)] = np.arange(places)[:, None]
    change = np.zeros((batch + 1, places + 1), np.int64)
    where = (image[:, None] + 1) * (places + 1) + seen_from[cell]
    by_mark = (mark_colour - bare_colour[cell])[:, None] << _SHIFTS.ravel()
    np.add.at(change.reshape(-1), where.ravel(), by_mark.ravel())
    change = change[:, :places]

    # Each image has the pairs at which it differs from the map.
    has_pair = change != 0
    has_pair[0] = True
    image, place = np.divmod(np.flatnonzero(has_pair), places)
    bare_number = (bare_colour[cells_at] << _SHIFTS.ravel()).sum(1)
    keys = place.astype(np.int64) << 48 | bare_number[place] + change[has_pair]
    order = keys.argsort()
    is_first = np.diff(keys[order], prepend=-1) > 0
    pair = np.empty_like(order)
    pair[order] = is_first.cumsum() - 1
    pair_place, pair_number = np.divmod(keys[order][is_first], 1 << 48)

    numbers, patch = np.unique(pair_number, return_inverse=True)
    bare_patch = patch[pair[pair_place]]  # the first pairs of `pair` are the map's, by place
    bare_patch[patch == bare_patch] = len(numbers)
    corners = _SHIFTS[:2, :2].ravel()
    small, quarters = np.unique(numbers[:, None] >> corners & _QUARTER, return_inverse=True)
    colours = GRID_COLOURS[small[:, None, None] >> _WINDOWS & 7]  # [quarters, 4, 4, 3]
    pixels = torch.from_numpy(colours).mT.reshape(-1, 12).float()

    tensor = torch.from_numpy
    by_image = tensor(pair), tensor(np.searchsorted(image, np.arange(batch + 1)))
    by_pair = tensor(image[order]), tensor(np.flatnonzero(is_first))
    patches = tensor(quarters.ravel()), tensor(patch), tensor(bare_patch)
    return _Pairs(pixels, *patches, pair_place, by_image, by_pair)


# --- The CNN ---


def _features(cnn: Any, pairs: _Pairs) -> tuple[Tensor, np.ndarray]:
    """[pairs, channels]: the features of each pair's patch, less those of the map's patch there;
    and which are live, which is where either of the two is not 0.
    """

    def convolve(conv: nn.Conv2d, rows: Tensor) -> Tensor:  # four rows are a 2x2 window
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(rows.view(-1, weight.shape[1]), weight, conv.bias).relu_()

    of_windows = F.linear(pairs.pixels, cnn[0].weight.flatten(1), cnn[0].bias).relu_()
    of_quarters = convolve(cnn[2], of_windows)
    of_patches = convolve(cnn[4], of_quarters.index_select(0, pairs.quarters))
    of_patches = F.pad(of_patches, (0, 0, 0, 1))  # a row of zeros
    own = of_patches.index_select(0, pairs.patch)
    bare = of_patches.index_select(0, pairs.bare_patch)
    return own - bare, (own.detach() + bare.detach()).numpy() != 0


# --- The linear layer ---


def _transposed(two: Tensor) -> Tensor:
    """`two.mT.contiguous()`, for two matrices. `channel_shuffle` does it three times as quickly."""
    _, rows, columns = two.shape
    as_pixels = two.reshape(1, 2, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(as_pixels, rows).permute(0, 2, 3, 1).reshape(2, columns, rows)


_spare: dict[tuple, list[np.ndarray]] = defaultdict(list)


def _recycled(*shape: int) -> Tensor:
    """`torch.empty`, in memory that a dead tensor had. New pages cost more than the products."""
    spare = _spare[shape]
    memory = spare.pop() if spare else np.empty(shape, np.float32)
    lent = memory.view()
    weakref.finalize(lent, spare.append, memory)
    return torch.from_numpy(lent)


def _sums(table: Tensor, rows: Tensor, starts: Tensor, factors: Tensor | None = None) -> Tensor:
    """Row k is the sum of `factors * table[rows]`, from `starts[k]` to the next start."""
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=factors)


class _LiveFeatures:
    """The live features, as a sparse matrix [pairs, the columns of the weight that they use]."""

    def __init__(self, features: Tensor, live: np.ndarray, place: np.ndarray, inputs: int) -> None:
        self.shape, self.at = features.shape, torch.from_numpy(np.flatnonzero(live))
        self.values = features.flatten().index_select(0, self.at)
        self.counts = np.count_nonzero(live, axis=1)
        self.starts = torch.from_numpy(self.counts.cumsum() - self.counts)
        channel_starts = np.arange(live.shape[1]) * (place[-1] + 1)
        column = (place[:, None] + channel_starts).ravel()[self.at.numpy()]

        is_used = np.bincount(column, minlength=inputs) > 0
        self.used, self.width = None, inputs
        if is_used.mean() < 0.3:  # so few that picking them out pays
            is_used[0] = True  # a matrix needs a column
            self.used, self.width = torch.from_numpy(np.flatnonzero(is_used)), int(is_used.sum())
            column = (is_used.cumsum() - 1)[column]
        self.column = torch.from_numpy(column)

    def blocks(self, weight: Tensor) -> Iterator[Tensor]:
        """The weights of a few outputs at a time, as [columns, outputs]."""
        for rows in weight.split(2 * _BLOCK):
            if self.used is not None:
                rows = rows.gather(1, self.used.expand(len(rows), -1))
            yield from _transposed(rows.reshape(2, -1, self.width))

    def times(self, block: Tensor) -> Tensor:
        return _sums(block, self.column, self.starts, self.values)

    def gradient(self, grads: list[Tensor], weight: Tensor) -> Tensor:
        """That of the features, from that of the products with each block."""
        starts = F.pad(self.starts, (0, 1), value=len(self.values))
        zeros, shape = torch.zeros_like(self.values), (self.shape[0], self.width)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            total = torch.sparse_csr_tensor(starts, self.column, zeros, shape)
        for grad, block in zip(grads, self.blocks(weight)):
            total = torch.sparse.sampled_addmm(total, grad, block.T)
        return torch.zeros(self.shape.numel()).index_copy_(0, self.at, total.values())

    def weight_gradient(self, grads: list[Tensor], weight: Tensor) -> Tensor:
        column = self.column.numpy()
        order = column.astype(np.min_scalar_type(self.width)).argsort(kind="stable")
        pair = torch.from_numpy(np.repeat(np.arange(self.shape[0]), self.counts)[order])
        counts = np.bincount(column, minlength=self.width)
        starts = torch.from_numpy(counts.cumsum() - counts)
        values = self.values.index_select(0, torch.from_numpy(order))

        result = _recycled(*weight.shape)
        for rows, grad in zip(result.split([grad.shape[1] for grad in grads]), grads):
            block = _sums(grad, pair, starts, values)
            if self.used is not None:
                rows.zero_().scatter_(1, self.used.expand(len(rows), -1), block.T)
            elif self.width % 2:
                rows.copy_(block.T)
            else:
                halves = rows.unflatten(1, (2, -1)).transpose(0, 1)
                halves.copy_(_transposed(block.unflatten(0, (2, -1))))
        return result


class _OfImages(torch.autograd.Function):
    """The images' part of the linear layer. It gives the gradient of all its weights, also of
    those for the `rest` of the inputs, since adding two such gradients would take long.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, rest: Tensor, live: np.ndarray, pairs: _Pairs
    ) -> Tensor:
        if weight.shape[1] != features.shape[1] * (pairs.place[-1] + 1) + rest.shape[1]:
            raise RuntimeError(f"the inputs do not fit a linear layer with {weight.shape[1]}")
        ctx.save_for_backward(weight, rest)
        ctx.pairs = pairs
        ctx.sparse = sparse = _LiveFeatures(features.detach(), live, pairs.place, weight.shape[1])
        parts = [_sums(sparse.times(b), *pairs.by_image) for b in sparse.blocks(weight.detach())]
        ctx.sizes = [part.shape[1] for part in parts]
        by_image = torch.cat(parts, dim=1)
        return by_image[1:] + by_image[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            advice = "write the plain line that stands beside it in your script"
            raise RuntimeError(f"maze_env.quick_cnn has no second derivative; {advice}")
        weight, rest = ctx.saved_tensors
        weight = weight.detach()
        by_image = torch.cat([grad.sum(0, keepdim=True), grad])
        grads = [_sums(b.contiguous(), *ctx.pairs.by_pair) for b in by_image.split(ctx.sizes, 1)]
        d_features = ctx.sparse.gradient(grads, weight).view(ctx.sparse.shape)
        d_weight = ctx.sparse.weight_gradient(grads, weight)
        d_weight[:, weight.shape[1] - rest.shape[1] :] = grad.T @ rest
        return d_features, d_weight, None, None, None


class _OfRest(torch.autograd.Function):
    """The other inputs' part. The actor's loss needs its gradient alone, and then skips the CNN."""

    @staticmethod
    def forward(ctx: Any, rest: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.first = weight.shape[1] - rest.shape[1]
        return F.linear(rest, weight[:, ctx.first :])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        [weight] = ctx.saved_tensors
        return grad @ weight[:, ctx.first :] if ctx.needs_input_grad[0] else None, None
