"""Models, runs and references that the tests share."""

from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / 'tests/fixtures'


def has_onedl_s_fork():
    return bool(list(distributions(name='onedl-mmcv')))
