"""The departments and the teams beneath them."""

import functools
from collections.abc import Container, Iterator, Mapping

from gpuslice.objects import names
from gpuslice.requests.statements import quote
from gpuslice.teams.accounts import Use
from gpuslice.teams.entitlements import NO_ENTITLEMENT, Entitlement

MOST_LEVELS = 16


class TeamTree:
    """It never changes. A team whose chain of parents has no end stands at the top."""

    def __init__(self, entitlements: Mapping[str, Entitlement]) -> None:
        self.entitlements = dict(entitlements)
        self._parents = {name: own.parent for name, own in entitlements.items() if own.parent}
        # By namespace, why its parent does not count.
        self.cut = {name: "it leads back here" for name in self._parents if self._leads_back(name)}
        self._parents = {n: parent for n, parent in self._parents.items() if n not in self.cut}
        for name in [name for name in self._parents if len(self._chain(name)) > MOST_LEVELS]:
            self.cut[name] = f"the tree would have more than {MOST_LEVELS} levels"
            del self._parents[name]
        self._lines = {name: self._chain(name) for name in self._parents}
        self.departments = set(self._parents.values())

    def of(self, namespace: str) -> Entitlement:
        return self.entitlements.get(namespace, NO_ENTITLEMENT)

    def parent_of(self, namespace: str) -> str:
        return self._parents.get(namespace, "")

    def line_of(self, namespace: str) -> tuple[str, ...]:
        """Returns the namespace, its department, that one's department, and so on."""
        return self._lines.get(namespace) or (namespace,)

    def guarantees_over(self, namespace: str) -> list[tuple[str, str]]:
        """Returns the holder and the model of each that covers its pods, the nearest first."""
        return [(n, model) for n in self.line_of(namespace) for model in self.of(n).guarantees]

    @functools.cached_property
    def weighted(self) -> set[str]:
        """Returns the namespaces that a stated weight covers."""
        return {
            name
            for name in self.entitlements
            if any(self.of(holder).weight is not None for holder in self.line_of(name))
        } - self._unclear

    @functools.cached_property
    def lenders(self) -> set[str]:
        """Returns the namespaces that have agreed to be reclaimed from."""
        covered = {name for name in self.entitlements if self.guarantees_over(name)}
        return (covered | self.weighted) - self._unclear

    @functools.cached_property
    def owners(self) -> set[str]:
        """Returns the namespaces that a guarantee of more than nothing covers."""
        return {
            name
            for name in self.lenders
            if any(any(self.of(n).guarantees[model]) for n, model in self.guarantees_over(name))
        }

    @functools.cached_property
    def guaranteed(self) -> dict[str, Use]:
        """Returns by model what all teams are guaranteed together."""
        models = {model for own in self.entitlements.values() for model in own.guarantees}
        totals = {model: self._guaranteed_on(model) for model in sorted({"", *models})}
        return {model: total for model, total in totals.items() if any(total)}

    def faults_of(self, namespace: str, existing: Container[str]) -> Iterator[str]:
        """Yields what is wrong with the namespace's place in the tree."""
        parent = self.of(namespace).parent
        if cause := self.cut.get(namespace):
            yield f"has no department: it states {quote(names.PARENT, parent)}, but {cause}"
        elif parent and parent not in existing:
            yield (
                f"states {quote(names.PARENT, parent)}, but there is no such namespace. "
                "That department has the weight 1, and no guarantee"
            )

    @functools.cached_property
    def _unclear(self) -> set[str]:
        """Returns the namespaces whose guarantee might protect any of their pods."""
        return {
            name
            for name in self.entitlements
            if any(self.of(holder).has_unclear_guarantee for holder in self.line_of(name))
        }

    def _guaranteed_on(self, model: str) -> Use:
        """A department has its own guarantee or the sum of its teams', whichever is more."""
        beneath: dict[str, Use] = {}
        every = {*self.entitlements, *self.departments}
        for name in sorted(every, key=lambda name: -len(self.line_of(name))):
            stated = {m: Use(*(n or 0 for n in own)) for m, own in self.of(name).guarantees.items()}
            own = stated.pop(model, Use())
            on_models = Use() if model else Use().plus(*stated.values())
            most = Use(*map(max, own, on_models, beneath.get(name, Use())))
            parent = self.parent_of(name)
            beneath[parent] = beneath.get(parent, Use()).plus(most)
        return beneath.get("", Use())

    def _leads_back(self, namespace: str) -> bool:
        return namespace in self._chain(namespace)[1:]

    def _chain(self, namespace: str) -> tuple[str, ...]:
        chain = [namespace]
        while chain[-1] in self._parents and len(chain) <= MOST_LEVELS:
            chain.append(self._parents[chain[-1]])
        return tuple(chain)
