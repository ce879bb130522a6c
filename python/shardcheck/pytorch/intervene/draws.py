"""Passes a step's random draws through the recorder, which in a pinned rerun puts the reference's in their place.

Where they cannot all be replayed, a rerun makes them constant instead, which is the same under any layout.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .. import compat, patches
from ..observe import randomness
from ..observe.context import Backward, Context, Intervention, Pass, guarded, stack
from ..observe.randomness import Randomness
from ..patches import Function, argument, with_argument
from ..tensors import has_values, overwrite
from . import noise
from .samples import Samples

STEP_BYTES = 16 << 20  # of draws on one rank; a step with more is not replayed
MASKS = ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d")
SAMPLERS = ("multinomial", "exponential_")  # what picks a token from a model's output
INDICES = ("randint", "randperm")  # after a trained model they pick the next batch


def _is_plain(drawn: Any) -> bool:
    return type(drawn) is Tensor and has_values(drawn) and drawn.numel() > 0 and not drawn.is_complex()


def _dropped(x: Tensor, kept: Tensor, rate: float, fused: bool, in_place: bool) -> Tensor:
    """Rounded as PyTorch does it: only its fused kernel keeps the scale in fp32."""
    if fused and not in_place:
        return x * kept * (1 / (1 - rate))
    factors = kept.to(x.dtype).div_(1 - rate)
    return x.mul_(factors) if in_place else x * factors


class Draws(Intervention):
    def __init__(self, context: Context, random: Randomness) -> None:
        super().__init__(context)
        self.random = random
        self._samples: Samples | None = None  # of the latest pass, until its backward
        self._turns: Counter[str] = Counter()  # by site, for those samples
        self._step, self._bytes = 0, 0
        self._replayed: dict[Any, Tensor] = {}  # by the generators' positions, which recomputation restores
        patches.connect(draw=self._draw)
        if not self.record.plan.dropout_off:
            patches.connect(dropout=self._dropout)
        if self.record.plan.host_seeded:
            patches.connect(convert=self._convert)

    def batch(self, current: Pass, data: list[tuple[str, Tensor]], at_entry: bool) -> None:
        if self._step != self.record.step:
            self._step, self._bytes, self._replayed = self.record.step, 0, {}
        if at_entry or self._samples is None:
            self._samples = Samples(data, None if current.training else self._samples)
            self._turns.clear()

    def before_backward(self, backward: Backward) -> None:
        self._samples = None

    def _is_noise(self, name: str) -> bool:
        """What is drawn before a step's first pass is part of the batch, and is pinned with it."""
        latest = self.progress.latest
        if not self.record.is_open or self.record.closing or latest is None or self.progress.update is not None:
            return False
        if stack.frames or (compat.in_backward() and name not in INDICES):
            return True
        between = latest.frozen or (name not in INDICES if latest.training else name in SAMPLERS)
        return self._samples is not None and between

    def _draw(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._is_noise(name) or (name == "randint" and randomness.is_seed(args, kwargs)):
            return original(*args, **kwargs)
        position = self._position(kwargs.get("generator"))
        drawn = self.random.apart(original, *args, **kwargs)
        in_model = stack.frames or compat.in_backward() or (self.progress.latest and self.progress.latest.in_step)
        if self.record.plan.dropout_off and in_model and noise.make_constant(name, drawn, args, kwargs):
            return drawn
        settings = [value for value in args if type(value) is float or (name in INDICES and type(value) is int)]
        replayed = self._follow(f"{name}{settings}", drawn, position, by_rows=name != "randperm")
        if replayed is not None:
            overwrite(drawn, replayed)
        return drawn

    def _convert(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """What NumPy or Python drew for each sample shows where it becomes a tensor."""
        result = original(*args, **kwargs)
        samples, host = self._samples, self.random.host
        if samples is None or compat.in_backward() or not self._is_noise("host") or not _is_plain(result):
            return result
        if (
            result is argument(args, kwargs, 0, "data")
            or not result.dim()
            or not host.has_moved()
            or len(result) != len(samples.keys)
        ):
            return result
        host.seed()  # or later draws would depend on the number of samples
        replayed = self._follow("host", result, None, by_rows=True)
        if replayed is not None:
            overwrite(result, replayed)
        return result

    def _dropout(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        x, rate = argument(args, kwargs, 0, "input"), randomness.dropout_rate(name, args, kwargs)
        if not rate:
            return original(*args, **kwargs)
        reachable = name in MASKS and 0 < rate < 1 and self._is_noise(name) and _is_plain(x)
        if not reachable or x.device.type not in ("cpu", "cuda") or not self._has_room(x.numel()):
            return self.random.dropout(name, original, *args, **kwargs)
        position = self._position(None)
        generator = torch.cuda.default_generators[x.get_device()] if x.is_cuda else torch.default_generator

        def draw_mask() -> Tensor:
            ones, keywords = with_argument(args, kwargs, 0, "input", torch.ones_like(x))
            mask: Tensor = original(*ones, **keywords) != 0
            return mask

        state = generator.get_state()
        with compat.quiet():
            kept = self.random.apart(draw_mask)
        replayed = self._follow(f"dropout[{rate}]", kept, position, by_rows=True)
        if replayed is not None:
            in_place = name.endswith("_") or bool(argument(args, kwargs, 3, "inplace"))
            return _dropped(x, replayed, rate, x.is_cuda and name == "dropout", in_place)

        def draw_again() -> Any:
            generator.set_state(state)
            return original(*args, **kwargs)

        result = self.random.apart(draw_again)
        self._confirm(result, kept)
        return result

    @guarded
    def _confirm(self, result: Tensor, kept: Tensor) -> None:
        """A kernel may place its draws by the tensor's address, and then the mask for ones was another."""
        if not compat.in_backward() and result.detach().masked_fill(kept, 0).nan_to_num(0).any():
            self.random.drew(recorded=False)

    def _has_room(self, size: int) -> bool:
        if compat.in_backward():
            return bool(self._replayed)
        return self._bytes + size <= STEP_BYTES and not self.random.missed_some

    def _position(self, generator: torch.Generator | None) -> Any:
        return randomness.positions([generator] if generator else []) if self.record.plan.replay_draws else None

    @guarded
    def _follow(self, what: str, drawn: Any, position: Any, by_rows: bool) -> Tensor | None:
        """The reference's values for this draw, if they are wanted and are others."""
        if compat.in_backward():
            return self._replayed.get((what, position))
        latest, size = self.progress.latest, drawn.numel() * drawn.element_size()
        if latest is None or self._samples is None or not _is_plain(drawn) or self._bytes + size > STEP_BYTES:
            self.random.drew(recorded=False)
            return None
        self._bytes += size
        self.random.drew(recorded=True)
        site = f"{next((frame.node.name for frame in reversed(stack.frames) if frame.node), '')} {what}"
        self._turns[site] += 1
        in_pass = latest.training or (latest.frozen and not what.startswith(SAMPLERS))
        fields = {"pass": latest.id if in_pass else None, "slot": f"{site} {self._turns[site]}"}
        keys = self._samples.keys
        replayed = self.record.draw(fields, keys if by_rows and drawn.shape[:1] == keys.shape else keys[None], drawn)
        if replayed is not None:
            self._replayed[what, position] = replayed
        return replayed
