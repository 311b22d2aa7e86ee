"""`AveragedModel`, the backend of every hook."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import chain
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors, walk
from mmavg.averaging.methods import AvgFn, Method, PerTensor, Uniform
from mmavg.averaging.running import RunningAverage, infinite_constants
from mmavg.averaging.store import Store
from mmavg.averaging.twin import follow_unaveraged_state, make_twin
from mmavg.averaging.window import Window
from mmavg.errors import InputError, check_choice

MODES = ('parameters', 'state_dict')


def resolve_device(device: Any) -> torch.device | None:
    """The device with its index filled in, once it is known to work."""
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).partition('\n')[0]
        raise InputError(f"device={device!r} is unusable ({reason}). Use None or 'cpu'.") from None


class AveragedModel(nn.Module):
    """A running average of a model's weights, used like `torch.optim.swa_utils.AveragedModel`.

    Args:
        model: The model to average, wrapped or not. It is not deep-copied.
        device: Where the average lives. None keeps each tensor on its source's device.
        avg_fn: `avg_fn(average, current, n_averaged)` returns one tensor's next average.
        mode: `'parameters'` copies buffers at each sample; `'state_dict'` averages float ones too.
        method: A batched method in place of `avg_fn`. The default is `Uniform()`.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device | str | int | None = None,
        avg_fn: AvgFn | None = None,
        mode: str = 'parameters',
        method: Method | None = None,
    ) -> None:
        super().__init__()
        self.mode = check_choice('mode', mode, MODES)
        self._average = RunningAverage(_choose_method(avg_fn, method), resolve_device(device))
        self._live = live = LiveTensors(model)
        self._twins: list[nn.Module] = []  # In a list, so that it is no submodule.
        self._copied = set(live.buffer_names)
        if mode == 'state_dict':
            self._copied = infinite_constants({name: live.tensors[name] for name in self._copied})
        self._bind(live)

    @property
    def n_averaged(self) -> Tensor:
        """The number of samples. It is counted on the host, so reading it never synchronises."""
        return torch.tensor(self._average.n_averaged)

    @property
    def method(self) -> Method:
        return self._average.method

    @property
    def module(self) -> nn.Module:
        """A copy of the model, made on first use, that shares the average's tensors."""
        if not self._twins:
            twin = make_twin(self._live, self._store.tensors, self._store.device)
            self._twins.append(twin)
        return self._twins[0]

    @property
    def _store(self) -> Store:
        return self._average.store

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: nn.Module) -> None:
        """Take a sample. The first one is copied."""
        self._follow(model)
        self._average.update()
        for twin in self._twins:
            follow_unaveraged_state(twin, model, self._store.device)

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the model's weights with the average."""
        self._follow(model)
        self._store.push()

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[nn.Module]:
        """Put the average into `model`, and restore its weights exactly on the way out."""
        self._follow(model)
        live, backup = self._live, self._store.back_up_sources()
        try:
            self._store.push()
            yield model
        finally:
            live.undo_rebinding()
            self._follow(model)
            self._store.push(backup)

    def _follow(self, model: nn.Module) -> None:
        if not (self._live.describes(model) and self._store.binding_is_live):
            self._bind(LiveTensors(model))

    def _bind(self, live: LiveTensors) -> None:
        stored = self._store.tensors
        for name in stored.keys() - live.tensors.keys() - self._live.buffer_names:
            raise InputError(f'The model has no {name}. Pass the model that is being averaged.')
        for name, tensor in live.tensors.items() if stored else ():
            if name in stored and stored[name].shape == tensor.shape:
                continue
            if name not in live.buffer_names:
                found = tuple(stored[name].shape) if name in stored else 'no such tensor'
                raise InputError(
                    f'{name} has shape {tuple(tensor.shape)} in the model, and the average has '
                    f'{found}. Pass the model that is being averaged.'
                )
            self._copied.add(name)  # A buffer that appears or changes shape has no mean.
        self._store.bind(live.tensors, self._copied)
        self._live = live
        if self._store.tensors is not stored:
            self._twins.clear()

    def named_parameters(
        self, prefix: str = '', recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        for name, tensor in self._named(prefix, remove_duplicate, buffers=False) if recurse else ():
            yield name, nn.Parameter(tensor, requires_grad=False)

    def named_buffers(
        self, prefix: str = '', recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield _dotted(prefix, 'n_averaged'), self.n_averaged
        yield from self._named(prefix, remove_duplicate, buffers=True) if recurse else ()

    def _named(self, prefix: str, unique: bool, buffers: bool) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for name, tensor in self._store.tensors.items():
            if (name in self._live.buffer_names) == buffers and not (unique and id(tensor) in seen):
                seen.add(id(tensor))
                yield _dotted(prefix, f'module.{name}'), tensor

    def named_modules(
        self, memo: Any = None, prefix: str = '', remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        # torch's update_bn looks for the BatchNorm layers this way.
        inner = self.module.named_modules(memo, _dotted(prefix, 'module'), remove_duplicate)
        return chain([(prefix, self)], inner)

    def train(self, mode: bool = True) -> AveragedModel:
        self.training = mode
        self.module.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> AveragedModel:
        """Follow `to`, `cuda` and `cpu`. Casts are ignored: the average keeps its precision."""
        devices = {block.kind.device for block in self._store.blocks}
        targets = {fn(torch.empty(0, device=device)).device for device in devices}
        if targets != devices:
            self._store.device = targets.pop()
            self._bind(LiveTensors(self._live.model))
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Cached views and addresses mean nothing in a copy, so a copy is built anew.
        return {
            'arguments': (self._live.model, self._store.device, None, self.mode, self.method),
            'copied': self._copied,
            'state': self.state_dict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        AveragedModel.__init__(self, *state['arguments'])
        self._copied |= state['copied']
        self._bind(self._live)
        self.load_state_dict(state['state'])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f'{prefix}n_averaged'] = self.n_averaged
        for name, tensor in self._store.tensors.items():
            destination[f'{prefix}module.{name}'] = tensor
        for name, module in _with_extra_state(self._live.model).items():
            destination[f'{prefix}module.{name}'] = module.get_extra_state()
        if isinstance(self.method, Window):
            for index, snapshot in enumerate(self.method.snapshots):
                for name, tensor in snapshot.items():
                    destination[f'{prefix}window.{index}.{name}'] = tensor

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        n_averaged = int(given.get('n_averaged', self._average.n_averaged))

        def take(key: str, like: Tensor) -> Tensor:
            if key not in given:
                missing_keys.append(prefix + key)
                return like
            value = given.pop(key)
            if value.shape != like.shape:
                error_msgs.append(f'{key} has shape {tuple(value.shape)}, not {tuple(like.shape)}')
                return like
            return value.detach()

        take('n_averaged', self.n_averaged)
        for name, tensor in self._store.tensors.items():
            tensor.copy_(take(f'module.{name}', tensor))
        for name in _with_extra_state(self._live.model):
            given.pop(f'module.{name}', None)  # It belongs to the live model.
        if isinstance(self.method, Window):
            snapshots = []
            for index in range(min(n_averaged, self.method.k)):
                snapshot = {}
                for name, tensor in self._store.tensors.items():
                    if self._store.is_averaged(name):
                        snapshot[name] = take(f'window.{index}.{name}', tensor)
                    else:
                        given.pop(f'window.{index}.{name}', None)
                snapshots.append(snapshot)
            self.method.restore(snapshots, n_averaged)
        unexpected_keys.extend(prefix + key for key in given)
        self._average.n_averaged = n_averaged

    def extra_repr(self) -> str:
        return f'method={self.method}, mode={self.mode!r}, n_averaged={self._average.n_averaged}'


def _choose_method(avg_fn: AvgFn | None, method: Method | None) -> Method:
    if avg_fn is not None and method is not None:
        raise InputError('Give avg_fn or method, not both.')
    if avg_fn is not None:
        if not callable(avg_fn):
            raise InputError(f'avg_fn must be a function, not {avg_fn!r}. Did you mean method=?')
        return PerTensor(avg_fn)
    if not isinstance(method, (Method, type(None))):
        raise InputError(
            f'method must be Uniform(), Exponential(momentum), Power(sigma_rel) or Window(k), '
            f'not {method!r}.'
        )
    # A window holds snapshots, which two averages must not share.
    return Window(method.k) if isinstance(method, Window) else method or Uniform()


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        f'{prefix}_extra_state': module
        for prefix, module in walk(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _dotted(prefix: str, name: str) -> str:
    return f'{prefix}.{name}' if prefix else name
