"""The methods under test: oracles, update rules, the GPT, its optimisers and teleportation.

`settings` and `rule_info` import no torch, so that planning stays quick; hence nothing is re-exported here.
"""
