"""Nesterov's template, which dawdles while the file $PACE exists, and raises if that file says so."""

import os
import time
from pathlib import Path

from baselines.plugin import register
from baselines.rules import Nesterov


@register("paced")
class Paced(Nesterov):
    def forward(self, oracle, x, v):
        pace = Path(os.environ.get("PACE", "no such file"))
        # Only in a job, which has its snapshot on the path: the submitter's vetting is left alone.
        if "/code/" in __file__ and pace.exists():
            time.sleep(0.1)
            if pace.exists() and pace.stat().st_size:
                raise ValueError("the rule was told to break")
        return super().forward(oracle, x, v)
