"""The paper's CNN and the linear layer after it, computed only where images differ from the map.

Three 2x2 convolutions see a 4x4 patch at each place of an image. A maze's image differs from the
bare map in three cells, so most places of a batch show the map's own patch, and the others show few
different ones. So the CNN runs once on each patch, the linear layer once on each pair of a place
and a patch, and every image adds up the pairs that it has. As a network learns, its last ReLU
comes to silence most features, and the linear layer then skips those too. The values and the
gradients are those of the plain layers.
"""

import copy
import weakref
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mazes.observations import GRID_COLOURS

from .wrappers import wrapper_names

_SMALLEST_BATCH = 16  # below it, the plain layers are as quick
_MOST_LIVE = 0.35  # with a larger share of live features, skipping the others does not pay
_DIGITS = len(GRID_COLOURS) ** np.arange(16)  # a patch is a number, with a digit for each cell
# The cells of a patch that each of the first convolution's windows sees, in the order in which the
# second and the third convolution take them: [2, 2] of the third, of the second, and of the first.
_CELLS = np.sum(np.meshgrid(*[[0, 4], [0, 1]] * 3, indexing="ij"), 0).reshape(16, 1, 4)
_PIXELS = torch.from_numpy(3 * _CELLS + np.arange(3)[:, None]).flatten()


class _Pairs(NamedTuple):
    """A batch of images as pairs of a place and a patch, sorted by place. Image 0 is the map."""

    pixels: Tensor  # [patches, 16 windows, 3 channels * 4 cells]
    plus: Tensor  # the patch of each pair
    minus: Tensor  # the map's patch there; for the map's own pairs, a row of zeros
    places: np.ndarray  # the place of each pair
    by_image: tuple[Tensor, Tensor]  # the pairs of each image, as `embedding_bag` takes them
    by_pair: tuple[Tensor, Tensor]  # and the images of each pair


class _Map:
    def __init__(self, image: np.ndarray) -> None:
        self.shape, self.image = image.shape, image.reshape(3, -1)
        self.colours = self._match(self.image.T).argmax(1)
        cells = np.arange(self.image.shape[1]).reshape(image.shape[1:])
        windows = sliding_window_view(cells, (4, 4)).reshape(-1, 16)
        self.patches = self.colours[windows] @ _DIGITS
        # The places that see each cell, by its digit there. One more place stands for none.
        self.seen_by = np.full((cells.size, 16), len(windows))
        self.seen_by[windows, np.arange(16)] = np.arange(len(windows))[:, None]

    @staticmethod
    def _match(pixels: np.ndarray) -> np.ndarray:
        return (pixels[:, None] == GRID_COLOURS).all(2)

    def __deepcopy__(self, memo: dict) -> "_Map":
        return self

    def pairs(self, images: Tensor) -> _Pairs | None:
        """None if these are not this map's images with a few marks."""
        flat = images.numpy().reshape(len(images), 3, -1)
        differs = (flat != self.image).any(1)
        image, cell = np.divmod(np.flatnonzero(differs), flat.shape[2])
        if len(cell) > 4 * len(images):
            return None
        match = self._match(flat[image, :, cell])
        if not match.any(1).all():
            return None
        return _pairs(self, len(images), np.stack([image + 1, cell, match.argmax(1)]).tobytes())


@lru_cache(2)  # several networks see a batch's observations, and its next observations
def _pairs(bare: _Map, batch: int, marks: bytes) -> _Pairs:
    image, cell, colour = np.frombuffer(marks, np.intp).reshape(3, -1)
    places = len(bare.patches)
    change = np.zeros((batch + 1) * (places + 1), np.int64)
    where = image[:, None] * (places + 1) + bare.seen_by[cell]
    np.add.at(change, where.ravel(), np.outer(colour - bare.colours[cell], _DIGITS).ravel())
    change = change.reshape(batch + 1, -1)[:, :places]
    differs = change != 0
    differs[0] = True
    image, place = np.divmod(np.flatnonzero(differs), places)
    numbers, patch = np.unique(bare.patches[place] + change[differs], return_inverse=True)

    keys = place * len(numbers) + patch
    order = keys.argsort()
    firsts = np.diff(keys[order], prepend=-1) > 0
    pair = np.empty_like(order)
    pair[order] = firsts.cumsum() - 1
    at, plus = np.divmod(keys[order][firsts], len(numbers))
    minus = np.where(plus == patch[at], len(numbers), patch[at])

    cells = GRID_COLOURS[numbers[:, None] // _DIGITS % len(GRID_COLOURS)]  # [patches, 16, 3]
    pixels = torch.from_numpy(cells).flatten(1)[:, _PIXELS].float()
    starts = np.searchsorted(image, np.arange(batch + 1))
    by_image = torch.from_numpy(pair), torch.from_numpy(starts)
    by_pair = torch.from_numpy(image[order]), torch.from_numpy(np.flatnonzero(firsts))
    return _Pairs(pixels, torch.from_numpy(plus), torch.from_numpy(minus), at, by_image, by_pair)


_spare: dict[tuple, list[np.ndarray]] = defaultdict(list)


def _recycled(*shape: int) -> Tensor:
    """`torch.empty`, in memory that a dead tensor had. New pages cost more than the products."""
    spare = _spare[shape]
    memory = spare.pop() if spare else np.empty(shape, np.float32)
    lent = memory.view()
    weakref.finalize(lent, spare.append, memory)
    return torch.from_numpy(lent)


class _ByPlace:
    """The products of features [pairs, channels] and weights [inputs, outputs], place by place."""

    def __init__(self, features: Tensor, weight: Tensor, places: np.ndarray) -> None:
        self.features, self.weight, self.counts = features, weight, np.bincount(places).tolist()

    def _split(self, weight: Tensor) -> tuple[Tensor, ...]:
        channels = self.features.shape[1]
        return weight[: channels * len(self.counts)].unflatten(0, (channels, -1)).unbind(1)

    def products(self) -> Tensor:
        pairs = len(self.features)
        products = _recycled(1 << pairs.bit_length(), self.weight.shape[1])[:pairs]
        rows = (each.split(self.counts) for each in (self.features, products))
        for x, out, w in zip(*rows, self._split(self.weight)):
            torch.mm(x, w, out=out)
        return products

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        d_features, d_weight = torch.empty_like(self.features), _recycled(*self.weight.shape)
        rows = (each.split(self.counts) for each in (self.features, grad, d_features))
        for x, g, dx, w, dw in zip(*rows, self._split(self.weight), self._split(d_weight)):
            torch.mm(g, w.T, out=dx)
            torch.mm(x.T, g, out=dw)
        return d_features, d_weight


def _sums(table: Tensor, rows: np.ndarray, factors: Tensor, into: np.ndarray, size: int) -> Tensor:
    """[size, columns]: row `into[k]` gets `factors[k] * table[rows[k]]`. `into` is sorted."""
    starts = torch.from_numpy(np.searchsorted(into, np.arange(size)))
    indices = torch.from_numpy(rows)
    return F.embedding_bag(indices, table, starts, mode="sum", per_sample_weights=factors)


class _ByFeature:
    """The same from the `live` features alone. The others are 0, and a ReLU ends their gradient."""

    def __init__(
        self, features: Tensor, weight: Tensor, places: np.ndarray, live: np.ndarray
    ) -> None:
        self.shape, self.weight, self.live = features.shape, weight, np.flatnonzero(live)
        self.pair, channel = np.divmod(self.live, features.shape[1])
        self.row = channel * (places[-1] + 1) + places[self.pair]  # of the weights
        self.values = features.flatten()[self.live].requires_grad_()

    def products(self) -> Tensor:
        with torch.enable_grad():
            self.result = _sums(self.weight, self.row, self.values, self.pair, self.shape[0])
        return self.result

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        d_features = torch.zeros(self.shape)
        d_values = torch.autograd.grad(self.result, self.values, grad, retain_graph=True)[0]
        d_features.view(-1)[self.live] = d_values
        order = self.row.argsort()
        by_row = self.pair[order], self.values[order], self.row[order]
        return d_features, _sums(grad, *by_row, len(self.weight))


class _Product(torch.autograd.Function):
    """The linear layer, from the features of the pairs and the `rest` of its inputs.

    `rest` gets no gradient here. The actor's loss needs that of the critic's `rest` alone, and
    autograd can then skip all of this.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, live: np.ndarray, rest: Tensor, weight: Tensor, pairs: _Pairs
    ) -> Tensor:
        ctx.save_for_backward(rest, weight)
        ctx.pairs = pairs
        inputs = features.detach(), weight.detach(), pairs.places
        few = np.count_nonzero(live) < _MOST_LIVE * live.size
        ctx.way = _ByFeature(*inputs, live) if few else _ByPlace(*inputs)
        sums = F.embedding_bag(pairs.by_image[0], ctx.way.products(), pairs.by_image[1], mode="sum")
        return sums[1:] + sums[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rest, weight), pairs = ctx.saved_tensors, ctx.pairs
        by_image = torch.cat([grad.sum(0, keepdim=True), grad])
        by_pair = F.embedding_bag(pairs.by_pair[0], by_image, pairs.by_pair[1], mode="sum")
        d_features, d_weight = ctx.way.gradients(by_pair)
        torch.mm(rest.T, grad, out=d_weight[len(weight) - rest.shape[1] :])
        return d_features, None, None, d_weight, None


class _Features(Tensor):
    """A CNN's output that has not been computed. It can be joined to other inputs and given to a
    `_Linear`. Any other use computes it plainly, so a changed network stays right.
    """

    cnn: "_CNN"
    images: Tensor
    pairs: _Pairs
    rest: Tensor

    @staticmethod
    def of(cnn: "_CNN", images: Tensor, pairs: _Pairs, rest: Tensor) -> "_Features":
        features: Any = torch.empty(0).as_subclass(_Features)
        vars(features).update(cnn=cnn, images=images, pairs=pairs, rest=rest)
        return features

    def plain(self) -> Tensor:
        if "value" not in vars(self):
            self.value = torch.cat([nn.Sequential.forward(self.cnn, self.images), self.rest], 1)
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.cat and [*args[1:], *kwargs.values()] in ([1], [-1]):
            first, *others = args[0]
            if isinstance(first, cls) and "value" not in vars(first):
                return cls.of(first.cnn, first.images, first.pairs, func([first.rest, *others], 1))
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs))
        return func(*args, **kwargs)


class _CNN(nn.Sequential):
    bare: _Map

    def forward(self, images: Tensor) -> Tensor:
        quick = len(images) >= _SMALLEST_BATCH and images.shape[1:] == self.bare.shape
        if quick and not images.requires_grad and (pairs := self.bare.pairs(images)):
            return _Features.of(self, images, pairs, images.new_empty(len(images), 0))
        return super().forward(images)

    def of_pairs(self, pairs: _Pairs) -> tuple[Tensor, np.ndarray]:
        """[pairs, channels]: the features of each pair's patch, less those of the map's own; and
        which are live, which is where either of the two is not 0.
        """
        x = pairs.pixels
        for depth, conv in enumerate(list(self)[:6:2]):
            weight = (conv.weight.permute(0, 2, 3, 1) if depth else conv.weight).flatten(1)  # type: ignore[operator]
            x = F.linear(x.reshape(-1, weight.shape[1]), weight, conv.bias).relu_()  # type: ignore[arg-type]
        x = F.pad(x, (0, 0, 0, 1))
        active = x.detach().numpy() != 0
        live = active[pairs.plus.numpy()] | active[pairs.minus.numpy()]
        return x.index_select(0, pairs.plus) - x.index_select(0, pairs.minus), live


class _Linear(nn.Linear):
    """Its weights lie transposed, so that those of one place are whole rows. Files hold them as
    `nn.Linear` does.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, _Features) or "value" in vars(x):
            return self._plain(x)
        of_images = _Product.apply(*x.cnn.of_pairs(x.pairs), x.rest.detach(), self.weight, x.pairs)
        of_rest = self.weight.detach()[len(self.weight) - x.rest.shape[1] :]
        return of_images + F.linear(x.rest, of_rest.T, self.bias)

    def _plain(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.shape[:-1] != (1,):
            return F.linear(x, self.weight.T, self.bias)
        rows = x[0].nonzero()[:, 0].numpy()  # one decision reads only the weights that it needs
        return _sums(self.weight, rows, x[0, rows], np.zeros_like(rows), 1) + self.bias

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T

    def _load_from_state_dict(self, state: Any, prefix: str, *more: Any) -> None:  # type: ignore[override]
        if f"{prefix}weight" in state:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, *more)


def _is_the_papers(cnn: Any) -> bool:
    """Three 2x2 convolutions of any width, each with a ReLU, and no hooks."""
    kinds = [nn.Sequential, *[nn.Conv2d, nn.ReLU] * 3, nn.Flatten]
    if [type(each) for each in cnn.modules()] != kinds or cnn[-1].start_dim != 1:
        return False
    forms = {(c.kernel_size, c.stride, c.padding, c.dilation, c.groups) for c in cnn[:6:2]}
    hooked = any(each._forward_hooks or each._forward_pre_hooks for each in cnn.modules())
    return forms == {((2, 2), (1, 1), (0, 0), (1, 1), 1)} and not hooked


def speed_up_cnn(env: gymnasium.Env, *networks: nn.Module) -> None:
    """Let these networks skip what is the same in all images of one maze. Call it before their
    copies and optimisers are made. On a GPU, or with any other input or CNN, it changes nothing.
    """
    image = getattr(env.unwrapped, "bare_image", None)
    if image is None or wrapper_names(env):
        return
    bare = _Map(image)
    for network in networks:
        if not all(each.is_cpu and each.dtype == torch.float32 for each in network.parameters()):
            continue
        for cnn, after in pairwise(_layers(network)):
            if _is_the_papers(cnn) and type(after) is nn.Linear:
                cnn.__class__, cnn.bare = _CNN, bare
                _transpose(after, _Linear)


def _layers(module: nn.Module) -> list[Any]:
    """In the order in which they were made, with the paper's CNN as one layer."""
    if _is_the_papers(module) or not list(module.children()):
        return [module]
    return [layer for child in module.children() for layer in _layers(child)]


def _transpose(linear: Any, kind: type) -> None:
    linear.__class__ = kind
    linear.weight.data = linear.weight.data.T.contiguous()
    linear.weight.transposed = kind is _Linear


def plain_copy(network: nn.Module) -> nn.Module:
    """A copy with torch's own layers, which rounds as a loaded checkpoint does."""
    network = copy.deepcopy(network)
    for module in network.modules():
        if isinstance(module, _CNN):
            module.__class__ = nn.Sequential  # type: ignore[assignment]
        if isinstance(module, _Linear):
            _transpose(module, nn.Linear)
    return network


def swap_layout(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """An optimiser's `state_dict`, from a file's layout to its weights', or back."""
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    states = dict(saved["state"])
    for k, state in states.items():
        if getattr(weights[k], "transposed", False):
            states[k] = {name: x.t().contiguous() for name, x in state.items()}
    return saved | {"state": states}
