"""Metric keys: their prefixed forms, which one decides, and in which direction."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Dict, Iterable, Mapping

from mmavg.utils.errors import InputError

Metrics = Dict[str, float]

# The toolboxes' headline keys, without their scope, their split or their case. The first
# pattern that fits any key decides.
_HEADLINES = (
    r'PQ|HOTA|NDS',
    r'.*mAP',
    r'(bbox_|segm_|Total )?AP|mIoU|MOTA|hmean',
    r'm?Dice|IoU|mFscore|top-?1(_acc)?|accuracy|word_acc|Recall@1|AR@100|CIDEr',
    r'PCKh?|NME|MPJPE(_all)?|PSNR|FID|SAD|rmse',
    r'F1([-_]score)?|AUC|acc',
    r'(bbox|segm)_mAP_50|.*_3D_AP40_moderate(_strict)?',
    r'.*_3D_AP11_moderate(_strict)?',
)
# Among equally prominent keys, one over all classes beats one class's.
_ALL_CLASSES = re.compile(
    r'(?<![a-z])(?i:overall|all|mean|avg|average|macro|total)(?![a-z])'
    r'|(^|/)(bbox_|segm_)?m[A-Z][^/]*$'
)
# Whole words of known metrics, which may end in a number, as in `top1` and `AP50`.
_LESS = re.compile(
    r'(loss(es)?|err|errors?|nll|fid|kid|mae|[sw]?mape|r?msl?e|epe|nme|mpjpe|mrrpe|lpips'
    r'|niqe|swd|sad|wer|cer|eer|ece|ppl|perplexity|silog|rel|bpc|bpb|bpd|brier)\d*'
)
_GREATER = re.compile(
    r'([am]?acc|accuracy|au(ro|pr)?c|m?precision|m?recall|m?ap|m?ar|m?dice|m?iou|m?fscore|psnr'
    r'|(ms)?ssim|pckh?|hmean|cider|(sacre)?bleu|rouge(l|lsum)?|pq|hota|mota|nds|top)\d*|(id)?f1'
)
# With one of these, a key is no longer the metric that it names.
_DERIVED = {'neg', 'negative', 'inv', 'inverse', 'std', 'var', 'gap', 'drop', 'diff', 'delta'}
_DERIVED |= {'time', 'scale', 'weight', 'threshold', 'count'}
_TRAINING, _VALIDATION = {'train', 'training'}, {'val', 'valid', 'validation', 'eval', 'dev'}
_SPLITS = {*_VALIDATION, 'test'}


def prefixed(key: str, prefix: str) -> str:
    """Turn 'coco/bbox_mAP' into 'coco/swa_bbox_mAP'.

    The prefix follows the slash, since MMDetection's analyze_logs.py reads only that part.
    """
    scope, slash, name = key.rpartition('/')
    return f'{scope}{slash}{prefix}{name}'


def has_prefix(key: str, prefix: str) -> bool:
    """Tell whether a key is that of the average with this prefix."""
    return key.rpartition('/')[2].startswith(prefix)


def unprefixed(key: str, prefix: str) -> str:
    """Turn an average's key back into the raw one."""
    scope, slash, name = key.rpartition('/')
    return f'{scope}{slash}{name[len(prefix) :]}'


def scalars(metrics: Mapping[str, Any]) -> Metrics:
    """Return the metrics that are single numbers."""
    return {
        str(key): float(value) if isinstance(value, Real) else float(value.item())
        for key, value in metrics.items()
        if isinstance(value, Real)
        or (math.prod(getattr(value, 'shape', [0])) == 1 and isinstance(value.item(), Real))
    }


@dataclass(frozen=True)
class Criterion:
    """The key that ranks files, and its direction."""

    key: str
    rule: str
    warning: str = field(default='', compare=False)  # Why it is not the one that was expected.

    def score(self, metrics: Metrics | None) -> float | None:
        """Return the key's value, or None if it is missing or is no score."""
        value = (metrics or {}).get(self.key)
        return value if value is not None and _is_score(self.key, value) else None

    def on_another_split(self, metrics: Metrics) -> float | None:
        """Return this metric's score among those of a split that may have its own name for it."""
        keys = keys_named(self.key, metrics)
        return replace(self, key=keys[0]).score(metrics) if len(keys) == 1 else None

    def signed_score(self, metrics: Metrics | None) -> float:
        """Return the score with the sign that makes higher better. No score is the worst."""
        score = self.score(metrics)
        if score is None:
            return -math.inf
        return score if self.rule == 'greater' else -score


def _is_score(key: str, value: float) -> bool:
    # COCO's tools give -1 for what they did not compute.
    return math.isfinite(value) and not (value == -1 and re.search('AP|AR|precision', key))


@dataclass(frozen=True)
class Preference:
    """The key and the direction that a config or a command asks for, if any."""

    key: str = 'auto'
    rule: str | None = None
    scope: str = ''  # Of a model with several halves, as 'teacher': the one that ships.

    def over(self, other: Preference) -> Preference:
        """Fill this preference's gaps from `other`."""
        scope = self.scope or other.scope
        if self.key == 'auto' or _names(self.key, other.key):
            key = other.key if self.key == 'auto' else self.key
            return Preference(key, self.rule or other.rule, scope)
        return replace(self, scope=scope)


AUTO = Preference()


def choose_criterion(
    scores: Iterable[Metrics],
    asked: Preference = AUTO,
    configured: Preference = AUTO,
    names: tuple[str, str] = ('--metric', '--rule'),
) -> Criterion | None:
    """Choose the key that ranks files, for every command and host. None without scores.

    What is `asked` must fit. What is only `configured` gives way, with a warning. `names` are the
    caller's names for the key and the rule, which messages quote.

    Without either, it is a toolbox's headline key, or else the first in which a whole word is a
    known metric. A loss comes last, and a key of the training split is never chosen. One over all
    classes beats one class's, `map` beats `map_50`, and of a teacher and its student the one that
    predicts counts. COCO's -1 is no score, so the next usable key then takes over.
    """
    keys = usable_keys(merged(scores))
    return _choose(keys, asked, configured, names) if keys else None


def usable_keys(scores: Metrics) -> dict[str, bool]:
    """Tell for each key whether its value is a score, and not NaN or COCO's -1."""
    return {key: _is_score(key, value) for key, value in scores.items()}


def merged(scores: Iterable[Metrics]) -> Metrics:
    """Merge scores to one value for each key, a usable one if it ever had one."""
    found: Metrics = {}
    for metrics in scores:
        found.update((k, v) for k, v in metrics.items() if k not in found or _is_score(k, v))
    return found


def _choose(
    keys: dict[str, bool],
    asked: Preference,
    configured: Preference,
    names: tuple[str, str],
) -> Criterion:
    """Choose among keys that are each usable or not, and fall back where that is allowed."""
    wanted = asked.over(configured)
    fallback = replace(asked, scope=wanted.scope)
    try:
        criterion = _resolve(wanted, list(keys), names)
    except InputError as error:
        if wanted.key == asked.key or asked.key != 'auto':
            raise
        try:
            criterion = _resolve(fallback, list(keys), names)
        except InputError:
            raise error from None
        criterion = replace(criterion, warning=f'Cannot follow {wanted.key!r}. {error}')
    usable = [key for key in keys if keys[key] and infer_rule(key) == criterion.rule]
    if keys[criterion.key] or asked.key != 'auto' or not usable:
        return criterion
    other = _resolve(fallback, usable, names)
    return replace(other, warning=f'{criterion.key} is -1 or NaN, so {other.key} ranks the files.')


def _resolve(wanted: Preference, keys: list[str], names: tuple[str, str]) -> Criterion:
    """Find the one key and the direction that a preference stands for, or say what to set."""
    if wanted.key in keys:
        matches = [wanted.key]
    else:
        matches = keys if wanted.key == 'auto' else keys_named(wanted.key, keys)
        matches = [key for key in matches if key.startswith(f'{wanted.scope}/')] or matches
    existing = f'The keys are: {", ".join(keys)}.'
    if wanted.key == 'auto':
        matches = [key for key in matches if not is_of_training(key, keys)]
        known = _keys_with_a_direction(matches, wanted.rule)
        if not known and len(matches) != 1:
            raise InputError(
                f'Cannot tell which validation score to rank by. Set {names[0]} to one, and '
                f'{names[1]} to its direction. {existing}'
            )
        matches = [min(known or matches, key=lambda key: _obscurity(key, keys))]
    if len(matches) != 1:
        raise InputError(f'{names[0]} {wanted.key!r} does not name one metric. {existing}')
    rule = wanted.rule or infer_rule(matches[0])
    if rule is None:
        choices = "'max' or 'min'" if names[1] == 'mode' else "'greater' or 'less'"
        raise InputError(
            f'Cannot tell whether a greater {matches[0]} is better. Set {names[1]} to '
            f'{choices}, or {names[0]} to another key. {existing}'
        )
    return Criterion(matches[0], rule)


def _keys_with_a_direction(keys: list[str], rule: str | None) -> list[str]:
    """Select the keys that can rank files, given a direction that the user may have set."""
    known = [key for key in keys if infer_rule(key)]
    if rule is None:
        return known
    if fitting := [key for key in known if infer_rule(key) == rule]:
        return fitting
    unknown = [key for key in keys if key not in known]
    if len(unknown) == 1:  # That must be what the direction was given for.
        return unknown
    return [] if unknown else known


def keys_named(name: str, keys: Iterable[str]) -> list[str]:
    """List the keys that a metric's name stands for.

    That is the key itself, or else those that add a scope to it, or else those that differ from
    it only in case, punctuation or the split, as `test/Acc` does from `val_acc`.
    """
    keys = list(keys)
    if name in keys:
        return [name]
    if scoped := [key for key in keys if _names(name, key)]:
        return scoped
    wanted = _letters(name)
    return [key for key in keys if wanted in (_letters(key), _letters(key.rpartition('/')[2]))]


def _letters(key: str) -> str:
    """Reduce a key to its lower-case words, without those that name a split for scoring."""
    return ''.join(word for word in _words(key) if word not in _SPLITS)


def _names(short: str, key: str) -> bool:
    return key == short or key.endswith(f'/{short}')


def _words(text: str) -> list[str]:
    """Split a key into its words: `valLoss` has two, and `mIoU`, a known word, has one."""
    words = []
    for part in re.findall('[A-Za-z0-9]+', text):
        is_known = _LESS.fullmatch(part.lower()) or _GREATER.fullmatch(part.lower())
        words += [part] if is_known else re.findall(r'[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*|\d+', part)
    return [word.lower() for word in words]


def is_of_validation(key: str) -> bool:
    """Tell whether a word of the key names the validation split."""
    return not _VALIDATION.isdisjoint(_words(key))


def is_of_training(key: str, keys: Iterable[str] = ()) -> bool:
    """Tell whether a key is of the training split: by its name, or as `loss` by `val_loss`."""
    words = _words(key)
    if not _VALIDATION.isdisjoint(words):
        return False
    named = (each for each in map(_words, keys) if not _VALIDATION.isdisjoint(each))
    copies = ([word for word in each if word not in _VALIDATION] for each in named)
    return not _TRAINING.isdisjoint(words) or words in copies


def _obscurity(key: str, keys: list[str]) -> tuple[bool, bool, int, bool, bool]:
    """Rate how unlikely a key is to be the headline one. The lowest rating is chosen."""
    words = _words(key)
    name = re.sub(rf'(?i)^({"|".join(_SPLITS)})_', '', key.rpartition('/')[2])
    tiers = (tier for tier, each in enumerate(_HEADLINES) if re.fullmatch(each, name, re.I))
    return (
        'test' in words,
        'loss' in words or 'losses' in words,  # A score of the task itself says more.
        next(tiers, len(_HEADLINES)),
        not _ALL_CLASSES.search(key),
        any(key.startswith(f'{other}_') for other in keys),  # As `map_50` is a part of `map`.
    )


def infer_rule(key: str) -> str | None:
    """Infer a key's direction from its words. It is None if no whole word tells."""
    # The metric's own name comes before its scope, as in `loss/accuracy`.
    for words in (_words(key.rpartition('/')[2]), _words(key)):
        if not _DERIVED.isdisjoint(words):
            return None
        rules = [
            'less' if _LESS.fullmatch(word) else 'greater'
            for word in words
            if _LESS.fullmatch(word) or _GREATER.fullmatch(word)
        ]
        if 'loss' in words or rules[-1:] == ['less']:  # As in `loss_iou` and `top1_error`.
            return 'less'
        if rules:
            return None if 'less' in rules else 'greater'
    return None
