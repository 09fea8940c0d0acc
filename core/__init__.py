"""What all the other layers share: the config schema, the errors, common records, and facts about the host.

It imports no other layer, and neither torch nor Prefect, so that commands which only look at a run start quickly.
"""
