"""The host of a user's own loop, which may have no validation and its own way to save."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import nn

from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import builtin
from mmavg.checkpoint.model_folders import save_folder_meta
from mmavg.training.folder_weights import FolderWeights
from mmavg.training.host import Host, Writer
from mmavg.utils.errors import InputError, WriteError, one_line
from mmavg.utils.modules import unwrap
from mmavg.utils.sharding import has_shards

Save = Callable[[Any, Path], object]
_REMEDY = 'Mend it and resume, or call load_average() and save the model yourself.'


class LoopHost(Host):
    """Stands for the functions that `Averager` was given, each of which may be None."""

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[Any], Mapping[str, Any]] | None,
        refresh: Callable[[Any], object] | None,
        generators: Sequence[object],
        save: Save | None,
    ) -> None:
        if not (evaluate is None or callable(evaluate)):
            raise InputError(
                f'evaluate must be a function of the model, not {evaluate!r}. Without one, give '
                "the folder by name, as in work_dir='run'."
            )
        if not (save is None or callable(save)):
            raise InputError(f'save must be a function of the model and a path, not {save!r}.')
        super().__init__(model, evaluate, refresh, generators)
        self._save = save
        if save is not None:
            self.ending = ''

    def can_validate(self) -> bool:
        """Tell whether there is an `evaluate`."""
        return self._evaluate is not None

    def check(self) -> None:
        """Refuse a `save` that would see only one rank's part of the model."""
        super().check()
        if self._save is not None and has_shards(self.model):
            raise InputError(
                'save runs on rank 0 alone, which has only a part of a sharded model. Leave it '
                'out, and at the end call load_average() and save the model as you always do.'
            )

    def writer(self) -> Writer:
        """Return a function that saves the model's present weights, with `save` if there is one."""
        save = self._save
        if save is None:
            return super().writer()
        self.check()  # The model may have been sharded since.

        def write(path: Path, meta: Mapping[str, Any]) -> None:
            try:
                save(unwrap(self.model), path)
            except Exception as error:
                raise WriteError(
                    f'save has failed. {_REMEDY} It raised {one_line(error)}'
                ) from error
            if not path.exists():
                raise WriteError(
                    f'save has written nothing at the path that it was given. {_REMEDY}'
                )
            if path.is_dir():
                save_folder_meta(path, builtin(meta))

        return write

    def load(self, path: Path) -> Weights:
        """Open the weights of such a file or folder."""
        return FolderWeights(path) if path.is_dir() else super().load(path)
