"""Nesterov's template, which is slow while the file $PACE exists, and raises if that file is not empty."""

import os
import time
from pathlib import Path

from baselines.plugin import register
from baselines.rules import Nesterov


@register("paced")
class Paced(Nesterov):
    def forward(self, oracle, x, v):
        pace = Path(os.environ.get("PACE", "no such file"))
        # Only a job is paced, not the submitter's vetting. A job loads its snapshot's copy, OUT/…/plugins/DIGEST.py.
        # Nor is the job's probe, whose context is 12.
        if Path(__file__).parent.name == "plugins" and x.shape[1] != 12 and pace.exists():
            time.sleep(0.1)
            if pace.exists() and pace.stat().st_size:
                raise ValueError("the rule was told to break")
        return super().forward(oracle, x, v)
