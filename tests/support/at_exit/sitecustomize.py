"""For each process that a test starts."""

import atexit
import gc
from pathlib import Path

# Searching the libraries for garbage takes a third of a short process's time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)


@atexit.register
def name_gloo_threads():
    """One that is left running aborts the process only now and then. This fails every time."""
    for path in Path('/proc/self/task').glob('*/comm'):
        try:
            if 'gloo' in (name := path.read_text().strip()):
                print(f'Still running at the exit: {name}', flush=True)
        except OSError:  # The thread has just ended.
            pass
