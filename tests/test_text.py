from types import SimpleNamespace

from mmavg import text


def test_progress_estimates_the_rest_and_keeps_quiet_in_between(monkeypatch, capsys):
    monkeypatch.setattr(text, 'time', SimpleNamespace(monotonic=iter([0, 30, 35, 90]).__next__))
    shown = text.Progress(5, quiet_seconds=10)
    with text.printing_notices():
        for name in 'abc':
            shown.advance(name)
    assert capsys.readouterr().out.splitlines() == [
        '[1 of at most 5; up to 0:02:00 left] a',
        '[3 of at most 5; up to 0:01:00 left] c',
    ]
