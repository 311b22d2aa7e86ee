import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r"__version__ = '(.+)'", (HERE / 'mmavg/utils/version.py').read_text())[0]
# The example configs go inside the package, where `mmavg::NAME` finds them.
CONFIG_FOLDERS = {path.parent.relative_to(HERE) for path in HERE.glob('configs/**/*.py')}
CONFIGS = {'.'.join(['mmavg', *each.parts]): each.as_posix() for each in sorted(CONFIG_FOLDERS)}
TEST = ['pytest', 'pytest-xdist', 'hypothesis', 'tensorboard']

setup(
    name='mmavg',
    version=VERSION,
    description='Weight averaging (SWA, LAWA, EMA) for MMDetection, Lightning and other trainers',
    long_description=(HERE / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    python_requires='>=3.8',
    packages=[*find_packages(include=['mmavg', 'mmavg.*']), *CONFIGS],
    package_dir=CONFIGS,
    package_data={'mmavg': ['py.typed', '__init__.pyi']},
    # Not mmengine: mmengine-lite and onedl-mmengine provide it too, and pip would overwrite them.
    install_requires=[
        *('torch>=2.1', 'numpy', 'safetensors'),
        *('fasteners', 'lazy_loader', 'msgspec>=0.18', 'tabulate>=0.8.3', 'tqdm'),
    ],
    extras_require={
        'det': [
            'mmengine>=0.10.7,<0.11',
            'mmdet>=3.3,<3.4',
            'mmcv-lite>=2.1,<2.2',  # mmdet 3.3 refuses 2.2.
            'torchvision',
            'setuptools<81',  # mmengine finds `mmdet::` configs through pkg_resources.
        ],
        'lightning': ['lightning>=2.2'],
        'huggingface': ['transformers>=4.57', 'accelerate'],
        'plot': ['matplotlib>=3.7'],
        'test': TEST,
        'dev': [*TEST, 'ruff', 'mypy', 'import-linter', 'build', 'types-tabulate', 'types-tqdm'],
        # For the tests of other toolboxes. MMSegmentation imports the last two without saying so.
        'toolboxes': ['mmsegmentation==1.2.2', 'mmpretrain==1.2.0', 'ftfy', 'regex'],
        'bench': [
            *('timm>=1.0', 'ema-pytorch', 'faster-coco-eval', 'lightning>=2.6'),
            *('peft', 'mergekit', 'deepspeed', 'diffusers'),
        ],
    },
    entry_points={'console_scripts': ['mmavg = mmavg.cli:main']},
)
