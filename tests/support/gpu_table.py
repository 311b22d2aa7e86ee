"""The table that `make test-gpu` ends with: `pytest -p support.gpu_table`."""

from collections import defaultdict

import torch

from mmavg.utils.text import format_table


def pytest_terminal_summary(terminalreporter):
    by_case = defaultdict(list)
    for outcome in ('passed', 'failed', 'error', 'skipped'):
        for report in terminalreporter.stats.get(outcome, []):
            name = report.nodeid.rpartition('::')[2].partition('[')[0]
            by_case[name].append((outcome, report))
    rows = []
    for name, results in sorted(by_case.items()):
        outcomes = {
            report.longrepr[2] if outcome == 'skipped' else outcome for outcome, report in results
        }
        figures = [f'{key} {value}' for _, each in results for key, value in each.user_properties]
        seconds = sum(getattr(report, 'duration', 0) for _, report in results)
        case = name.replace('test_', '', 1).replace('_', ' ').replace(' s ', "'s ")
        rows.append((case, ', '.join(sorted(outcomes)), f'{seconds:.0f}', '; '.join(figures)))
    where = 'a rehearsal without a GPU'
    if torch.cuda.is_available():
        where = f'{torch.cuda.device_count()} x {torch.cuda.get_device_name()}'
    terminalreporter.write_line(f'\nTorch {torch.__version__}, {where}:\n')
    terminalreporter.write_line(format_table(['Case', 'Result', 'Seconds', 'Figures'], rows))
