"""`AveragedModel`, the backend of every hook."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import chain
from typing import AbstractSet, Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from mmavg.averaging.copying import ModuleCopy, follow_unaveraged_state, in_training_mode
from mmavg.averaging.live import LiveTensors, restored
from mmavg.averaging.methods import AvgFn, Batched, Method, MultiAvgFn, PerTensor, Uniform
from mmavg.averaging.store import Store, at_least_float32, step_together
from mmavg.averaging.tensors import STATISTICS, check_patterns, first_non_finite, without_a_mean
from mmavg.utils.errors import InputError, check_bool, check_choice
from mmavg.utils.modules import unwrap, walk
from mmavg.utils.sharding import (
    distributed_like,
    has_shards,
    is_a_shard,
    local,
    share_of,
    whole_shape,
)

MODES = ('parameters', 'state_dict')


def resolve_device(device: Any) -> torch.device | None:
    """Return the device with its index filled in, once it is known to work."""
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).partition('\n')[0]
        raise InputError(f"device={device!r} is unusable ({reason}). Use None or 'cpu'.") from None


class AveragedModel(nn.Module):
    """A running average of a model's weights, used like `torch.optim.swa_utils.AveragedModel`.

    Integer and bool tensors, spectral norm's vectors and masks are copied. A mask is an untrained
    tensor that holds infinity, or has `mask` in its name and only zeros and ones. Tied tensors are
    updated once. On sharded parameters each rank averages its own shards, also if the model is
    sharded later. `state_dict()` then has DTensors, or under ZeRO 3 plain shares that each rank
    must save, and `applied_to` takes the place of `module`.

    The state has torch's keys, to which a `Window` adds `window.I.*`. Unlike in torch:

    - Tensors pair by name, through DDP and `torch.compile`, and are followed when they are rebound,
      moved or recast.
    - Half precision is averaged in float32, which `module` then has too.
    - A buffer's value that is not finite is left out.
    - `n_averaged` is on the CPU. After its `fill_(0)`, the average starts anew.
    - `multi_avg_fn` is called for each block of 4 million elements.

    Args:
        model: The model to average, wrapped or not. It is not deep-copied.
        device: Where the average lives. None keeps each tensor on its source's device.
        avg_fn: `avg_fn(average, current, n_averaged)` returns one tensor's next average.
        mode: `'parameters'` copies buffers at each sample; `'state_dict'` averages float ones too.
        method: A batched method in place of `avg_fn`. The default is `Uniform()`.
        multi_avg_fn: As in torch: updates a list of averages in place from a list of tensors.
        use_buffers: As in torch: True means `mode='state_dict'`.
        copy: Patterns for the names of tensors that are copied at each sample, not averaged.

    Examples:
        >>> averaged = mmavg.AveragedModel(model, mode='state_dict')
        >>> for batch in loader:
        ...     train_step(model, batch)
        ...     averaged.update_parameters(model)
        >>> int(averaged.n_averaged)
        4
        >>> with averaged.applied_to(model):
        ...     evaluate(model)
        {'loss': ...}
    """

    _left_out: AbstractSet[str] = frozenset()
    _offers_a_full_window = True  # A distributed checkpoint fills only the keys that it is offered.

    def __init__(
        self,
        model: nn.Module,
        device: torch.device | str | int | None = None,
        avg_fn: AvgFn | None = None,
        mode: str = 'parameters',
        method: Method | None = None,
        *,
        multi_avg_fn: MultiAvgFn | None = None,
        use_buffers: bool = False,
        copy: Sequence[str] = (),
    ) -> None:
        super().__init__()
        check_choice('mode', mode, MODES)
        self.mode = 'state_dict' if check_bool('use_buffers', use_buffers) else mode
        self.method = _choose_method(avg_fn, multi_avg_fn, method)
        self.n_averaged = torch.tensor(0, device='cpu')  # Reading it never waits for a GPU.
        self._store = Store(resolve_device(device))
        self._live = LiveTensors(model)
        self._copy: ModuleCopy | None = None  # Made when `module` is first asked for.
        untrained = self._live.untrained_names - self._left_out
        self._copied = without_a_mean(self._live.tensors, untrained, check_patterns(copy))
        self._bind(self._live)

    @property
    def use_buffers(self) -> bool:
        """Whether floating-point buffers are averaged too."""
        return self.mode == 'state_dict'

    @property
    def module(self) -> nn.Module:
        """A copy of the model, made on first use, that shares the average's tensors."""
        if self._copy is None:
            self._copy = ModuleCopy(self._live, self._all_tensors(), self._store.device)
        return self._copy.module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model with the averaged weights."""
        return self.module(*args, **kwargs)

    @torch.no_grad()
    def update_parameters(self, model: nn.Module, weight: float | None = None) -> None:
        """Take a sample. The first is copied; a later one has `weight`, or else the method's."""
        if not self._live.describes(model):
            self._bind(LiveTensors(model))
        if self._copy is None:
            self._sample(weight)
            return
        with self._changing():
            self._sample(weight)
            follow_unaveraged_state(self.module, model, self._store.device)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Surround a change of the average, so that `module` follows it."""
        if self._copy is None:
            yield
            return
        with in_training_mode(self._copy.module):
            self._copy.pull(self._store.tensors)
            yield
            self._copy.push(self._store.tensors)

    def _take_in_writes(self) -> None:
        """Take over what was written to a `module` that has tensors of its own."""
        if self._copy is not None:
            self._copy.pull(self._store.tensors)

    def _sample(self, share: float | None) -> None:
        """Copy the tensors that have no mean, and move the others towards the model's."""
        count = self._store.n_averaged = int(self.n_averaged)
        self._store.pull(averaged=False)
        if share is None or count == 0:
            self.method.update(self._store, count)
        else:
            self._store.lerp(share)
        self.n_averaged.fill_(count + 1)

    def _all_tensors(self) -> dict[str, Tensor]:
        stored = self._store.tensors
        return {n: stored[n] if n in stored else t.detach() for n, t in self._live.tensors.items()}

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the model's weights with the average."""
        averaged = self.tensors_for(model)
        self._live.put(averaged)

    def tensors_for(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the average's own tensors, under the names that `model` has now."""
        self._bind(LiveTensors(model))
        return self._store.tensors

    def first_non_finite(self) -> str | None:
        """Return the name of a tensor that holds NaN, or infinity that is not there on purpose."""
        return first_non_finite(self._store.tensors, self._live.untrained_names)

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[nn.Module]:
        """Put the average into `model`, and restore its weights exactly on the way out."""
        with restored(model, self._store.device):
            self.copy_to(model)
            yield model

    def _bind(self, live: LiveTensors) -> None:
        """Read from these tensors from now on, and follow what has changed about them."""
        self._take_in_writes()
        if unwrap(live.model) is not unwrap(self._live.model):
            _check_same_parameters(self._all_tensors(), self._live, live)
        elif live is not self._live:
            self._follow_renaming(live)
            self._follow_sharding(live)
            self._begin_with(live, self._live.lazy.keys())
        stored = self._store.tensors
        sources = {n: tensor for n, tensor in live.tensors.items() if n not in self._left_out}
        for name, tensor in sources.items():
            if stored and (name not in stored or stored[name].shape != tensor.shape):
                self._copied.add(name)  # It has no history to average with.
        buffers = live.buffer_names - self._copied
        if self.use_buffers:
            self._store.bind(sources, self._copied, guarded=buffers)
        else:
            statistics = {name for name in buffers if name.endswith(STATISTICS)}
            self._store.bind(sources, self._copied | buffers, guarded=statistics)
        self._live = live
        if self._copy is not None and _outline(self._store.tensors) != _outline(stored):
            self._copy = None

    def _begin_with(self, live: LiveTensors, names: AbstractSet[str]) -> None:
        """Take these tensors' present values as those of all samples so far."""
        for name in names & live.tensors.keys():
            value = live.tensors[name].detach()
            self._store.tensors[name] = value
            for snapshot in self.method.snapshots:
                snapshot[name] = value.to('cpu', at_least_float32(value.dtype), copy=True)

    def _notice_sharding(self) -> None:
        """Follow a model that was sharded since the last look."""
        if not self._live.is_sharded and has_shards(self._live.model):
            self._bind(LiveTensors(self._live.model))

    def _follow_sharding(self, live: LiveTensors) -> None:
        """Keep only this rank's share of the average, if the model was sharded later."""
        for name, tensor in live.registered.items():
            if not is_a_shard(tensor) or live.tensors[name].shape == whole_shape(tensor):
                continue
            for tensors in (self._store.tensors, *self.method.snapshots):
                if name in tensors and tensors[name].shape == whole_shape(tensor):
                    tensors[name] = share_of(tensors[name], tensor)

    def _follow_renaming(self, live: LiveTensors) -> None:
        """Move an average along with a parameter that pruning or the like has renamed."""
        former = {id(tensor): name for name, tensor in self._live.registered.items()}
        for name, tensor in live.registered.items():
            if name not in self._store.tensors and (old := former.get(id(tensor))):
                if old in self._copied:
                    self._copied.add(name)
                for tensors in (self._store.tensors, *self.method.snapshots):
                    if old in tensors:
                        tensors[name] = tensors[old]

    def named_parameters(
        self, prefix: str = '', recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the averaged parameters, under torch's names for them."""
        if not recurse:
            return
        for name, tensor in self._named(prefix, remove_duplicate, buffers=False):
            yield name, nn.Parameter(tensor, requires_grad=False)

    def named_buffers(
        self, prefix: str = '', recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield `n_averaged` and the average's buffers, under torch's names for them."""
        yield _dotted(prefix, 'n_averaged'), self.n_averaged
        if recurse:
            yield from self._named(prefix, remove_duplicate, buffers=True)

    def _named(self, prefix: str, unique: bool, buffers: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers, or else the parameters, with their names."""
        seen = set()
        for name, tensor in self._all_tensors().items():
            source = id(self._live.tensors[name])
            if (name in self._live.buffer_names) == buffers and not (unique and source in seen):
                seen.add(source)
                yield _dotted(prefix, f'module.{name}'), tensor

    def named_modules(
        self, memo: Any = None, prefix: str = '', remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield this module and those of `module`."""
        # torch's update_bn looks for the BatchNorm layers this way.
        inner = self.module.named_modules(memo, _dotted(prefix, 'module'), remove_duplicate)
        return chain([(prefix, self)], inner)

    def train(self, mode: bool = True) -> AveragedModel:
        """Set the mode of `module`."""
        self.training = mode
        self.module.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> AveragedModel:
        """Follow `to`, `cuda` and `cpu`. Casts are ignored: the average keeps its precision."""
        devices = {block.kind.device for block in self._store.blocks}
        targets = {fn(torch.empty(0, device=device)).device for device in devices}
        if targets != devices:
            self.move(targets.pop())
        return self

    def move(self, device: torch.device | None) -> None:
        """Keep the average there from now on. None keeps each tensor beside its source."""
        self._store.device = device
        self._bind(LiveTensors(self._live.model))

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
        """Add the count, the average and any window of snapshots to a state dict."""

        def add(group: str, tensors: Mapping[str, Tensor]) -> None:
            for name in filter(self._live.registered.__contains__, tensors):
                like = self._live.registered[name]
                destination[f'{prefix}{group}.{name}'] = distributed_like(tensors[name], like)

        self._notice_sharding()
        self._take_in_writes()
        destination[f'{prefix}n_averaged'] = self.n_averaged.clone()
        add('module', self._all_tensors())
        for name, module in _with_extra_state(self._live.model).items():
            destination[f'{prefix}module.{name}'] = module.get_extra_state()
        snapshots = list(self.method.snapshots)
        if self._live.is_sharded and self._offers_a_full_window:
            averaged = {n: t for n, t in self._store.tensors.items() if self._store.is_averaged(n)}
            for _ in range(self.method.n_snapshots - len(snapshots)):
                snapshots.append({name: torch.zeros_like(each) for name, each in averaged.items()})
        for index, snapshot in enumerate(snapshots):
            add(f'window.{index}', snapshot)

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
        """Take the count, the average and any window of snapshots from a state dict."""
        self._notice_sharding()
        given = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        n_averaged = int(given.get('n_averaged', self.n_averaged))

        def take(key: str, like: Tensor) -> Tensor:
            if key not in given:
                missing_keys.append(prefix + key)
                return like
            value = local(given.pop(key))
            if value.shape != like.shape:
                error_msgs.append(f'{key} has shape {tuple(value.shape)}, not {tuple(like.shape)}')
                return like
            return value.detach()

        take('n_averaged', self.n_averaged)
        with self._changing():
            for name, tensor in self._store.tensors.items():
                tensor.copy_(take(f'module.{name}', tensor))
        for name in (*_with_extra_state(self._live.model), *self._left_out):
            given.pop(f'module.{name}', None)  # It belongs to the live model.
        snapshots = []
        for index in range(min(n_averaged, self.method.n_snapshots)):
            snapshot = {}
            for name, tensor in self._all_tensors().items():
                if name not in self._left_out and self._store.is_averaged(name):
                    snapshot[name] = take(f'window.{index}.{name}', tensor)
                else:
                    given.pop(f'window.{index}.{name}', None)
            snapshots.append(snapshot)
        self.method.restore(snapshots, n_averaged)
        unused = tuple(f'window.{n}.' for n in range(len(snapshots), self.method.n_snapshots))
        unexpected_keys.extend(prefix + key for key in given if not key.startswith(unused))
        self.n_averaged.fill_(n_averaged)

    def extra_repr(self) -> str:
        """Show the method, the mode and the count."""
        return f'method={self.method}, mode={self.mode!r}, n_averaged={int(self.n_averaged)}'


class TrackedAverage(AveragedModel):
    """A run's average. It has no copy of the tensors `left_out`, which must not change."""

    _offers_a_full_window = False

    def __init__(self, model: nn.Module, left_out: AbstractSet[str], **settings: Any) -> None:
        self._left_out = frozenset(left_out)
        super().__init__(model, **settings)

    def take_in(self, names: AbstractSet[str]) -> None:
        """Hold these tensors too, with their present values as those of all samples so far."""
        live = LiveTensors(self._live.model)
        self._bind(live)
        self._left_out = self._left_out - names
        self._copied |= without_a_mean(live.tensors, live.untrained_names & names)
        self._begin_with(live, names)
        self._bind(live)

    def leaves_alone(self, names: AbstractSet[str]) -> set[str]:
        """Select those of a model's names that `copy_to` does not write to."""
        return set(names & self._left_out)

    def own_state(self) -> dict[str, Any]:
        """Return its state dict without the tensors that it has no copy of."""
        left_out = {f'module.{name}' for name in self._left_out}
        return {key: value for key, value in self.state_dict().items() if key not in left_out}

    @torch.no_grad()
    def sample_with(self, others: Sequence[TrackedAverage], shares: Sequence[float]) -> None:
        """Take one sample into this and other averages, gathering the model's tensors once."""
        averages, live = (self, *others), self._live
        if any(each._copy is not None for each in averages):
            for average, share in zip(averages, shares):
                average.update_parameters(live.model, share)
            return
        if any(each._live is not live for each in others) or not live.describes(live.model):
            live = LiveTensors(live.model)
            unaveraged = set().union(*(each._copied for each in averages))
            for average in averages:
                average._copied = set(unaveraged)
                average._bind(live)
        step_together([each._store for each in averages], shares)
        for average in averages:
            average.n_averaged.add_(1)


def _outline(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """List what a copy of the model must have alike in order to follow these tensors."""
    return {name: (tensor.shape, tensor.device, tensor.dtype) for name, tensor in tensors.items()}


def _check_same_parameters(
    stored: Mapping[str, Tensor], old: LiveTensors, new: LiveTensors
) -> None:
    """Refuse another model whose parameters do not fit the average."""
    if missing := stored.keys() - new.tensors.keys() - old.buffer_names:
        raise InputError(f'The model has no {min(missing)}. Pass the model that is being averaged.')
    for name in new.tensors:
        if name in new.buffer_names:
            continue
        shape = tuple(new.tensors[name].shape)
        found = tuple(stored[name].shape) if name in stored else 'no such tensor'
        if found != shape:
            raise InputError(
                f'{name} has shape {shape} in the model, and the average has {found}. '
                'Pass the model that is being averaged.'
            )


def _choose_method(
    avg_fn: AvgFn | None, multi_avg_fn: MultiAvgFn | None, method: Method | None
) -> Method:
    """Make the method from whichever one of the three arguments was given."""
    ways = {'avg_fn': avg_fn, 'multi_avg_fn': multi_avg_fn, 'method': method}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise InputError(f'Give {given[0]} or {given[1]}, not both.')
    if given and method is None and not callable(ways[given[0]]):
        raise InputError(
            f'{given[0]} must be a function, not {ways[given[0]]!r}. Did you mean method=?'
        )
    if avg_fn is not None:
        return PerTensor(avg_fn)
    if multi_avg_fn is not None:
        return Batched(multi_avg_fn)
    if not isinstance(method, (Method, type(None))):
        raise InputError(
            f'method must be Uniform(), Exponential(momentum), Power(sigma_rel) or Window(k), '
            f'not {method!r}.'
        )
    return method.unshared() if method else Uniform()


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Find the modules that have extra state, by its key in a state dict."""
    return {
        f'{prefix}_extra_state': module
        for prefix, module in walk(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _dotted(prefix: str, name: str) -> str:
    return f'{prefix}.{name}' if prefix else name
