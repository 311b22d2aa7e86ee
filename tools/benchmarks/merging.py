"""`average` on sharded bfloat16 folders, beside mergekit's linear merge.

Both write shards of 100 MB. The figures are the highest anonymous memory and the median CPU time of
three, above a process that has made its imports.
"""

from __future__ import annotations

import time
from pathlib import Path
from shutil import rmtree
from statistics import median
from tempfile import TemporaryDirectory
from typing import Callable

import torch
from safetensors.torch import load_file

from benchmarks.anonymous import peak_of
from benchmarks.growth import in_a_new_process
from mmavg.utils.text import format_table

_SHARD, _INPUTS, _REPEATS = 100_000_000, 4, 3


def _write_folders(root: Path, layers: int) -> list[Path]:
    """Fine-tunes of one Llama. Each of its layers has 25.7 MB."""
    import transformers

    sizes = dict(hidden_size=1024, intermediate_size=2816, num_attention_heads=8, vocab_size=1000)
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    folders = [root / f'run{index}' for index in range(_INPUTS)]
    for folder in folders:
        for parameter in model.parameters():
            parameter.data += 0.002 * torch.randn(parameter.shape[-1])
        model.save_pretrained(folder, max_shard_size=_SHARD)
    return folders


def _mmavg(folders: list[Path], out: Path) -> Callable[[], object]:
    from mmavg import average

    return lambda: average(*folders, out=out)


def _mergekit(folders: list[Path], out: Path) -> Callable[[], object]:
    import transformers.models.llama.modeling_llama  # noqa: F401  So that it counts as an import.
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    models = [dict(model=str(each), parameters=dict(weight=1)) for each in folders]
    settings = dict(models=models, merge_method='linear', dtype='bfloat16')
    options = MergeOptions(
        out_shard_size=_SHARD, copy_tokenizer=False, write_model_card=False, quiet=True
    )
    return lambda: run_merge(MergeConfiguration.model_validate(settings), str(out), options)


def _cost(
    tool: Callable[..., Callable[[], object]], folders: list[Path], out: Path
) -> tuple[int, float]:
    rmtree(out, ignore_errors=True)
    merge, start = tool(folders, out), time.process_time()
    return peak_of(merge), time.process_time() - start


def _error(out: Path, folders: list[Path]) -> float:
    """Of one matrix, against the mean in float64."""

    def matrix(folder: Path) -> torch.Tensor:
        shards = map(load_file, sorted(folder.glob('*.safetensors')))
        key = 'model.layers.0.mlp.up_proj.weight'
        return next(each[key] for each in shards if key in each).double()

    exact = torch.stack(list(map(matrix, folders))).mean(0)
    return float((matrix(out) - exact).norm() / exact.norm())


def measure(device: str) -> str:
    rows = []
    for layers in (39, 10):
        with TemporaryDirectory() as name:
            folders, out = _write_folders(Path(name), layers), Path(name, 'mean')
            size = sum(each.stat().st_size for each in folders[0].glob('*.safetensors'))
            for title, tool in (('mmavg', _mmavg), ('mergekit', _mergekit)):
                peaks, seconds = zip(
                    *(in_a_new_process(_cost, tool, folders, out) for _ in range(_REPEATS))
                )
                shards = len(list(out.glob('*.safetensors')))
                costs = f'{max(peaks) / 1e6:.0f}', f'{median(seconds):.2f}'
                rows.append(
                    (f'{size / 1e6:.0f}', title, shards, *costs, f'{_error(out, folders):.2g}')
                )
    header = ['MB in each input', 'Tool', 'Shards', 'Peak anonymous MB', 'CPU seconds', 'Error']
    return format_table(header, rows)
