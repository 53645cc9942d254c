"""A suite of four-step runs, and the verdicts on the folder that the fixture `train` puts them in."""

import json

from tests.in_process import yuriibench

GD, POLYAK = "gd-lie-trotter", "polyak-lie-trotter"
SUITE = f"""extends = "quick"
[axes]
rule = ["{GD}", "{POLYAK}"]
teleport = "off"
seed = [0, 1, 2]
[settings]
model = {{ layers = 1, heads = 2, width = 16, context = 16 }}
train = {{ steps = 4, batch_size = 4, precision = "float32" }}
eval = {{ every = 2, tokens = 64 }}
"""
FAST = f'[[control]]\nname = "fast"\nwhen = {{ rule = "{GD}" }}\noptim.adamw_lr = 0.03\n'
OVERRIDE = f'[[override]]\nwhen = {{ rule = "{POLYAK}" }}\noptim.adamw_lr = 0.03\n'


def claim(name, better, than):
    return f'[[claim]]\nname = "{name}"\nbetter = "{better}"\nthan = "{than}"\n'


FAST_WINS, POLYAK_WINS = claim("fast wins", "fast", GD), claim("Polyak wins", POLYAK, GD)


def checks(*options, code, source="out"):
    return json.loads(yuriibench("check", source, "--json", *options, code=code).out)["checks"]


def claims(*options, code=0, source="out"):
    return {check["name"]: check for check in checks(*options, code=code, source=source) if "name" in check}
