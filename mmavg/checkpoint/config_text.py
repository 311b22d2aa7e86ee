"""A dumped config's settings, read and edited as text, since running it would run its code."""

from __future__ import annotations

import ast
import re
from typing import Any, Collection, Dict, Iterable, Iterator, Mapping

ConfigValues = Dict[str, Any]
_TRACKER = re.compile(
    r'VisBackend$|(Wand[bB]|M[lL][fF]low|ClearML|Neptune|Comet|D(vcl|VCL)ive|Pavi|Segmind)\w*Hook$'
)
_PRIVATE = re.compile(
    r'(?i)vis_backends|log_config|(\w*_)?(passw(or)?d|secret\w*|(api|access)_?key\w*'
    r'|(api|access|auth|hf)_token)'
)
# A tracker may have been given these too, but a model cannot do without them.
_NEEDED = re.compile(r'default_scope|model|metainfo|\w+_(dataloader|pipeline|cfg|evaluator)')


def parse_settings(text: str) -> ConfigValues:
    """Read a config's top-level settings from its text. Any but literals are None."""
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError):
        return {}
    assignments = (node for node in body if isinstance(node, ast.Assign))
    return {getattr(node.targets[0], 'id', ''): _value(node.value) for node in assignments}


def saved_settings(checkpoint: Mapping[str, Any]) -> ConfigValues:
    """Read the settings of the config in a checkpoint's meta; empty if it has none."""
    text = (checkpoint.get('meta') or {}).get('cfg')
    return parse_settings(text) if isinstance(text, str) else {}


def _value(node: ast.AST) -> object:
    """Turn a literal, a list or a `dict(...)` into its value, and anything else into None."""
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        inner = _value(node.args[0]) if node.args else {}
        keywords = {keyword.arg: _value(keyword.value) for keyword in node.keywords}
        return {**inner, **keywords} if isinstance(inner, dict) else keywords
    if isinstance(node, ast.Dict):
        return {str(_value(k)): _value(v) for k, v in zip(node.keys, node.values) if k}
    if isinstance(node, (ast.List, ast.Tuple)):
        return list(map(_value, node.elts))
    try:
        return ast.literal_eval(node)  # type: ignore[arg-type]
    except ValueError:
        return None


def hook_configs(cfg: Any) -> Iterator[ConfigValues]:
    """Yield the settings of a config's default hooks and custom hooks."""
    hooks = [*(cfg.get('default_hooks') or {}).values(), *(cfg.get('custom_hooks') or ())]
    return (hook for hook in hooks if isinstance(hook, Mapping))  # type: ignore[misc]


def type_name(part: Mapping[str, Any]) -> str:
    """Return the bare name of a part's `type`, which may be a class or have a scope."""
    kind = part.get('type')
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]


def is_ours(part: Mapping[str, Any]) -> bool:
    """Tell whether a part of a config is one of mmavg's."""
    kind = part.get('type')
    is_scoped = str(getattr(kind, '__module__', kind)).startswith('mmavg.')
    return is_scoped or kind in ('SWAHook', 'LAWAHook', 'AutoAverageHook')


def is_averaging_hook(hook: Mapping[str, Any]) -> bool:
    """Tell whether a hook's settings are those of one of mmavg's averaging hooks."""
    names = ('SWAHook', 'LAWAHook', 'EMAHook', 'AveragingHook', 'AutoAverageHook')
    return is_ours(hook) and type_name(hook) in names


def without_mmavg(text: str) -> str:
    """Return the config without the hooks, schedulers and imports that need mmavg."""
    text = re.sub(r"""(\bimports['"]?\s*[=:]\s*)(['"]mmavg[\w.]*['"])""", r'\1[\2]', text)
    return _without_nodes(text, _our_nodes(ast.parse(text)))


def without_trackers(text: str) -> str:
    """Return the config without experiment trackers, the variables that fed them, and passwords."""
    parts = (each for node in _private_nodes(ast.parse(text)) for each in ast.walk(node))
    values = map(_value, (each for each in parts if isinstance(each, ast.expr)))
    private = [value for value in values if value and isinstance(value, (str, dict, list))]
    names = [
        name
        for name, value in parse_settings(text).items()
        if _PRIVATE.fullmatch(name) or (value in private and not _NEEDED.fullmatch(name))
    ]
    text = without_settings(text, names)
    text = _without_nodes(text, _private_nodes(ast.parse(text)))
    return re.sub(r"""://[^/\s'"]*@""", '://', text)


def _is_a_tracker(value: object) -> bool:
    return isinstance(value, dict) and bool(_TRACKER.search(type_name(value)))


def _private_nodes(parent: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions that are trackers or hold secrets."""
    named: dict[ast.AST, object] = {}
    if isinstance(parent, ast.Dict):
        named = {value: _value(key) for key, value in zip(parent.keys, parent.values) if key}
    elif isinstance(parent, ast.keyword):
        named = {parent.value: parent.arg}
    elif isinstance(parent, ast.Assign):
        named = {parent.value: getattr(parent.targets[0], 'id', '')}
    for node in ast.iter_child_nodes(parent):
        is_tracker = isinstance(node, (ast.Call, ast.Dict)) and _is_a_tracker(_value(node))
        if isinstance(node, ast.expr) and (is_tracker or _PRIVATE.fullmatch(str(named.get(node)))):
            yield node
        else:
            yield from _private_nodes(node)


def _without_nodes(text: str, nodes: Iterable[ast.expr]) -> str:
    """Cut these expressions out of the text, each with its key and its comma."""
    source = text.encode()  # The parser counts bytes.
    starts = [0, *(match.end() for match in re.finditer(b'\n', source))]
    for node in sorted(nodes, key=lambda n: (-n.lineno, -n.col_offset)):
        before = source[: starts[node.lineno - 1] + node.col_offset]
        after = source[starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0) :]
        label = re.search(rb"""(\w+=|['"][^'"]*['"]:)?\s*\Z""", before[-200:])
        before = before[: len(before) - len(label[0] if label else b'')]
        source = before + re.sub(rb'^\s*,', b'', after)
    return source.decode()


def without_settings(text: str, names: Collection[str]) -> str:
    """Return the config without these top-level settings."""
    lines = text.split('\n')
    for node in reversed(ast.parse(text).body):
        if isinstance(node, ast.Assign) and getattr(node.targets[0], 'id', '') in names:
            del lines[node.lineno - 1 : node.end_lineno]
    return '\n'.join(lines)


def _is_our_module(value: object) -> bool:
    return isinstance(value, str) and value.split('.')[0] == 'mmavg'


def _our_nodes(parent: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions that are parts or imports of mmavg's."""
    for node in ast.iter_child_nodes(parent):
        value = _value(node) if isinstance(node, (ast.Call, ast.Dict, ast.Constant)) else None
        is_import = isinstance(parent, (ast.List, ast.Tuple)) and _is_our_module(value)
        is_part = isinstance(value, dict) and is_ours(value) and not isinstance(parent, ast.Assign)
        if isinstance(node, ast.expr) and (is_import or is_part):
            yield node
        else:
            yield from _our_nodes(node)
