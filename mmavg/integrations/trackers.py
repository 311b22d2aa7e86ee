"""Text for experiment trackers, which no trainer's logger interface has a call for."""

from __future__ import annotations

from typing import Any, Mapping


def add_texts(
    experiment: Any, texts: Mapping[str, str], step: int, run_id: str | None = None
) -> None:
    """Send texts to a TensorBoard writer, to W&B, to MLflow, or to its client with a `run_id`."""
    run = getattr(experiment, 'run', experiment)
    for name, text in texts.items():
        if hasattr(experiment, 'add_text'):
            experiment.add_text(name, text, step)
            experiment.flush()
        elif hasattr(experiment, 'set_tag'):
            experiment.set_tag(*filter(None, [run_id]), name, text)
        elif hasattr(run, 'summary'):
            run.summary[name] = text
