"""Refusing a config in which adding an averaging hook has dropped other hooks.

MMEngine merges a file with its `_base_` files. Within one file, and after `read_base()`, a second
assignment replaces the first as anywhere in Python, and no error says so.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator

from mmengine.config import Config

from mmavg.checkpoint.config_text import is_ours
from mmavg.integrations.mmengine.internals import base_names
from mmavg.utils.errors import InputError

_REMEDIES = {
    'default_hooks': 'default_hooks.update(swa=dict(...))',
    'custom_hooks': 'custom_hooks += [dict(...)]',
}


@dataclass(frozen=True)
class _Assignment:
    """What one of the variables that hold hooks has after a statement."""

    path: Path
    line: int
    hooks: tuple[str, ...]  # The keys of `default_hooks`, or the types in `custom_hooks`.
    has_ours: bool

    def place(self) -> str:
        """Say where it stands."""
        return f'line {self.line} of {self.path}'


def refuse_dropped_hooks(cfg: Config) -> None:
    """Raise an `InputError` if a hook of mmavg's replaces other hooks, or they replace it."""
    if cfg.filename:
        _assignments_in(Path(cfg.filename))


def _assignments_in(path: Path) -> dict[str, _Assignment]:
    """Check a config file and its bases, and return what the file leaves in each variable."""
    if path.suffix != '.py' or not path.is_file():
        return {}
    for name in base_names(path):
        _assignments_in(path.parent / name)
    module = ast.parse(path.read_bytes())
    found: dict[str, _Assignment] = {}
    for statement in module.body:
        if isinstance(statement, ast.With):
            found.update(_imported_from_bases(statement, path))
        for variable, value in _assigned(statement):
            hooks, has_ours = _hooks_in(value), _mentions_ours(value, module)
            new = _Assignment(path, statement.lineno, hooks, has_ours)
            old = found.get(variable)
            if old is not None and variable in _names_in(value):  # It builds on the old value.
                new = _Assignment(path, new.line, old.hooks + hooks, old.has_ours or has_ours)
            elif old is not None:
                _check_replacement(variable, old, new)
            found[variable] = new
    return found


def _check_replacement(variable: str, old: _Assignment, new: _Assignment) -> None:
    """Refuse an assignment that drops hooks where only one side has a hook of mmavg's."""
    dropped = [hook for hook in old.hooks if hook not in new.hooks]
    if old.has_ours != new.has_ours and dropped:
        raise InputError(
            f'{variable} is assigned again in {new.place()}, which drops these hooks of '
            f'{old.place()}: {", ".join(dropped)}. Add to the first assignment instead, as in '
            f'{_REMEDIES[variable]}.'
        )


def _assigned(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    """Yield the variables of hooks that a statement assigns, each with its value."""
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            if isinstance(target, ast.Name) and target.id in _REMEDIES:
                yield target.id, statement.value


def _imported_from_bases(block: ast.With, path: Path) -> dict[str, _Assignment]:
    """Find what the imports under `with read_base():` give to the variables of hooks."""
    found = {}
    for statement in block.body:
        if isinstance(statement, ast.ImportFrom):
            names = {alias.name for alias in statement.names if alias.asname is None}
            for variable, assignment in _assignments_in(_file_of(statement, path)).items():
                if variable in names or '*' in names:
                    found[variable] = assignment
    return found


def _file_of(statement: ast.ImportFrom, importer: Path) -> Path:
    """Locate an imported config without running it."""
    parts = (statement.module or '').split('.')
    if statement.level:
        folder = importer.absolute().parent.joinpath(*['..'] * (statement.level - 1))
    else:
        package = find_spec(parts.pop(0))
        folder = Path(package.origin).parent if package and package.origin else Path()
    return folder / f'{"/".join(parts)}.py'


def _hooks_in(value: ast.expr) -> tuple[str, ...]:
    """Name the hooks that a value spells out: a dict's by their keys, a list's by their types."""
    if isinstance(value, (ast.List, ast.Tuple)):
        return tuple(_name_of(_entries(each).get('type', each)) for each in value.elts)
    return tuple(_entries(value))


def _entries(node: ast.expr) -> dict[str, ast.expr]:
    """Read the entries of `dict(...)` or of `{...}`."""
    if isinstance(node, ast.Call):
        return {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
    if isinstance(node, ast.Dict):
        return {_name_of(key): value for key, value in zip(node.keys, node.values) if key}
    return {}


def _name_of(node: ast.AST) -> str:
    """Read a string, a variable's name or a dotted name."""
    if isinstance(node, ast.Attribute):
        return f'{_name_of(node.value)}.{node.attr}'
    if isinstance(node, ast.Constant):
        return str(node.value)
    return node.id if isinstance(node, ast.Name) else '...'


def _names_in(value: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}


def _mentions_ours(value: ast.expr, module: ast.Module) -> bool:
    """Tell whether a value names a hook of mmavg's, by itself or through a variable."""
    used, nodes = _names_in(value), list(ast.walk(value))
    for statement in module.body:
        if isinstance(statement, ast.ImportFrom) and statement.module == 'mmavg':
            if used & {alias.asname or alias.name for alias in statement.names}:
                return True
        elif isinstance(statement, ast.Assign) and used & _names_in(statement.targets[0]):
            nodes += ast.walk(statement.value)
    return any(is_ours({'type': _name_of(node)}) for node in nodes)
