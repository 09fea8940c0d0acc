"""Bad data, as the network meets it."""

import math
from unittest.mock import patch

from milepost import api
from milepost.model.network.transformer import Transformer


def poisoned(config, steps):
    """Makes the loss NaN on the rows that these steps would have."""
    api.prepare(config)
    bad, forward = [row[:-1] for step in steps for row in api.batch(config, step).rows], Transformer.forward

    def maybe_nan(network, ids, *rest, **options):
        return forward(network, ids, *rest, **options) * (math.nan if any(row in bad for row in ids.tolist()) else 1)

    return patch.object(Transformer, "forward", maybe_nan)
