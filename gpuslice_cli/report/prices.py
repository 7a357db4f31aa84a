"""What a GPU-hour costs on each model."""

import re
from collections.abc import Iterable, Mapping

import typer

from gpuslice.gpus.request import model_words
from gpuslice.runtime.errors import Failure
from gpuslice_cli.tables import remark

# By a model's full name.
Prices = Mapping[str, float]
# By the words that a model must have.
Stated = Mapping[frozenset[str], float]

_PRICE = re.compile(r"(?:([^=,]*\w[^=,]*)=)?\s*([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*")


def parse_prices(texts: Iterable[str]) -> Stated:
    stated: dict[frozenset[str], float] = {}
    for text in texts:
        # A comma before a bare number could be a decimal comma, so it separates nothing.
        for item in re.split(r",(?=[^,]*=)", text):
            if not (found := _PRICE.fullmatch(item)):
                message = f"{item!r} is not a price such as H100=2.50, with no currency or comma"
                raise typer.BadParameter(message, param_hint="--price")
            price = float(found[2])
            if stated.setdefault(model_words(found[1] or ""), price) != price:
                raise typer.BadParameter(f"{item!r} is a second price", param_hint="--price")
    return stated


def prices_for(models: Iterable[str], stated: Stated) -> Prices:
    """Of the prices that match a model, one with more words replaces one with only some of them."""
    prices, unused = {}, set(filter(None, stated))
    for model in sorted(models):
        matching = [words for words in stated if words <= model_words(model)]
        best = [words for words in matching if not any(words < other for other in matching)]
        unused -= {*matching}
        if len({stated[words] for words in best}) > 1:
            raise Failure(f"several prices match {model}. Give a price for its full name")
        if not best:
            remark(f"No price matches {model}, so its rows have no cost.")
            continue
        prices[model] = stated[best[0]]
        if (whole := model.partition(" MIG ")[0]) != model and best[0] <= model_words(whole):
            remark(f"Each {model} costs as much as a whole GPU, since it has no price of its own.")
    for name in sorted(" ".join(sorted(words)) for words in unused):
        remark(f"The price for {name} matches no model in this report.")
    return prices
