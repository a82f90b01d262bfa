"""The first module that the fork server imports. Importing it turns off that process's garbage collector.

The server only imports libraries, whose objects stay alive. Traversing them during the imports, in each
worker and at exit would take about two seconds. This follows the documentation of `gc.freeze`.
"""

import atexit
import gc
import os

gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(gc.freeze)
