"""The GPUs that a run can be planned for without one at hand, and what a user says about renting them.

The figures are from data sheets. A card's peak arithmetic is in model/training/devices.py, under its `device_name`.
No price is built in, since prices differ by provider and by the week. One that a user gives is for one card and one
hour, as providers quote it, whereas `hardware.price_per_hour` is for the whole machine.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .errors import BadInputError

Prices = float | Mapping[str, float] | None
"""The price of one card for an hour, or such a price for each of several cards by name."""

AMPERE = (8, 0)
"""The compute capability that brought bf16, TF32 and the fast attention kernels."""

# Far more than a run of this project can use. It keeps a mistyped number from taking minutes to plan.
_MOST_CARDS = 1024


class Card(NamedTuple):
    name: str
    device_name: str
    """What torch calls it."""
    memory_mib: int
    """What the driver reports, rounded down. With error correction that is less than the data sheet's figure."""
    memory_gb_per_second: int
    link_gb_per_second: int
    """To another card of the machine, in one direction: over NVLink where it has that, and else over PCIe."""
    capability: tuple[int, int]

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib << 20


CARDS = {
    card.name: card
    for card in (
        Card("t4", "Tesla T4", 14_900, 320, 16, (7, 5)),
        Card("v100", "Tesla V100-SXM2-16GB", 16_100, 900, 150, (7, 0)),
        Card("l4", "NVIDIA L4", 22_500, 300, 32, (8, 9)),
        Card("a10g", "NVIDIA A10G", 22_500, 600, 32, (8, 6)),
        Card("rtx3090", "NVIDIA GeForce RTX 3090", 24_080, 936, 32, (8, 6)),
        Card("rtx4090", "NVIDIA GeForce RTX 4090", 24_080, 1008, 32, (8, 9)),
        Card("rtx5090", "NVIDIA GeForce RTX 5090", 32_000, 1792, 64, (12, 0)),
        Card("l40s", "NVIDIA L40S", 45_400, 864, 32, (8, 9)),
        Card("a100-40gb", "NVIDIA A100-SXM4-40GB", 40_300, 1555, 300, (8, 0)),
        Card("a100", "NVIDIA A100-SXM4-80GB", 81_000, 2039, 300, (8, 0)),
        Card("h100-pcie", "NVIDIA H100 PCIe", 81_000, 2000, 64, (9, 0)),
        Card("h100", "NVIDIA H100 80GB HBM3", 81_000, 3350, 450, (9, 0)),
        Card("h200", "NVIDIA H200", 143_000, 4800, 450, (9, 0)),
        Card("b200", "NVIDIA B200", 182_000, 8000, 900, (10, 0)),
    )
}
_OTHER_NAMES = {"a100-80gb": "a100", "h100-sxm": "h100", "h100-80gb": "h100"}


class Rental(NamedTuple):
    """Some cards of one kind, which train one run together."""

    card: Card
    gpus: int
    price_per_hour: float | None
    """For all of them, as `hardware.price_per_hour` is."""

    def __str__(self) -> str:
        return f"{self.gpus} x {self.card.name}"


def card_named(name: str) -> Card:
    """Case, spaces and dashes do not matter, so `RTX 4090` is `rtx4090`."""
    for known in (*CARDS, *_OTHER_NAMES):
        if _letters_and_digits(known) == _letters_and_digits(name):
            return CARDS[_OTHER_NAMES.get(known, known)]
    raise BadInputError(
        f"There are no figures for a card called {name!r}.",
        f"Choose the nearest of {', '.join(CARDS)}. Or run `milepost plan` without --gpu on the card itself.",
    )


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def rentals(gpu: str | Sequence[str], gpus: int, price: Prices) -> list[Rental]:
    """Reads the options --gpu, --gpus and --price. A card without a price is compared by its hours alone."""
    names = [name for each in ([gpu] if isinstance(gpu, str) else gpu) for name in each.split(",")]
    if "all" in map(_letters_and_digits, names):
        cards = list(CARDS.values())
    else:
        cards = list(dict.fromkeys(map(card_named, names)))
    if not 1 <= gpus <= _MOST_CARDS:
        raise BadInputError(f"--gpus is {gpus}.", f"Give the number of cards, from 1 to {_MOST_CARDS:,}.")
    prices = _prices_by_card(cards, price)
    return [Rental(card, gpus, gpus * prices[card] if card in prices else None) for card in cards]


def _prices_by_card(cards: Sequence[Card], price: Prices) -> dict[Card, float]:
    if price is None:
        return {}
    if isinstance(price, Mapping):
        prices = {card_named(name): amount for name, amount in price.items()}
    elif len(cards) == 1:
        prices = {cards[0]: price}
    else:
        raise BadInputError(
            "One price was given for several kinds of card.",
            "Name each card that has one, as in --price h100=2.5 --price a100=1.3. Or leave it out to compare hours.",
        )
    for card, amount in prices.items():
        if card not in cards:
            raise BadInputError(f"--price names {card.name}, and --gpu does not.", f"Add --gpu {card.name}.")
        if not 0 <= amount < math.inf:
            raise BadInputError(f"{amount} is no price.", "Give what one card costs for an hour, as in --price 2.5.")
    return prices


def parse_prices(texts: Sequence[str]) -> Prices:
    """Reads `2.5`, or any number of `h100=2.5`, which commas may also separate."""
    entries = [entry.rpartition("=") for text in texts for entry in text.split(",")]
    try:
        prices = {name: float(amount) for name, _, amount in entries}
    except ValueError:
        prices = {}
    if len(prices) < len(entries) or ("" in prices and len(prices) > 1):
        raise BadInputError(
            f"--price cannot read {' '.join(texts)}.",
            "Give what one card costs for an hour, as in --price 2.5, or once for each card, as in --price h100=2.5.",
        )
    return prices.get("", prices or None)
