"""Makes each process that a test starts name the gloo threads that it has left running.

Such a thread aborts the process only now and then. This way, a test fails every time.
"""

import atexit
from pathlib import Path


@atexit.register
def name_gloo_threads():
    for path in Path('/proc/self/task').glob('*/comm'):
        try:
            if 'gloo' in (name := path.read_text().strip()):
                print(f'Still running at the exit: {name}', flush=True)
        except OSError:  # The thread has just ended.
            pass
