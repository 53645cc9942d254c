import platform
import subprocess
import sys

import pytest

# In a process of its own, since the setting cannot be undone.
SHARE_KEPT = """
import sys, psutil
from harness.training.execution import keep_freed_memory
if sys.argv[1] == "keep":
    keep_freed_memory()
resident = lambda: psutil.Process().memory_info().rss
idle = resident()
blocks = [b"x" * 2**20 for _ in range(200)]
full = resident()
del blocks
print((resident() - idle) / (full - idle))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize(("setting", "share"), [("keep", 1), ("default", 0)])
def test_freed_memory_stays_in_the_process(setting, share):
    kept = subprocess.check_output([sys.executable, "-c", SHARE_KEPT, setting])
    assert float(kept) == pytest.approx(share, abs=0.1)
