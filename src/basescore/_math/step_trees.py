"""A function of one feature, represented as a balanced tree that either booster can store."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from basescore._typing import Array, ColumnCategories, Floats

# SHAP divides by each node's fraction of the rows, so empty nodes need a positive lower bound.
_MIN_FRACTION = 1e-9


class Node(NamedTuple):
    """A tree node: its value, its fraction of the training rows, and an optional split.

    A number goes left if it is at most the threshold `cut`. A category in `codes` goes right.
    """

    value: float
    fraction: float
    children: tuple[Node, ...] = ()
    missing_left: bool = False
    cut: float = 0.0
    codes: Array | None = None

    @property
    def gain(self) -> float:
        """The variance that the split explains."""
        return sum(child.fraction * (child.value - self.value) ** 2 for child in self.children)


class StepFunction(NamedTuple):
    """A feature's log-odds and fraction of the rows in each case.

    `values` and `fractions` have shape (n_cases,). Case -1 is a missing value. With `cuts`, of
    shape (n_cases - 2,), case `i` has the upper bound `cuts[i]` and case -2 is any larger value.
    Without, case `i` is the category code `i` and case -2 is any unknown code.
    """

    feature: int
    values: Floats
    fractions: Floats
    cuts: Floats | None

    def to_numeric_tree(self) -> Node:
        """Return a tree of numeric splits."""
        # For categories, the thresholds are the midpoints between codes.
        cuts = np.arange(len(self.values) - 2) + 0.5 if self.cuts is None else self.cuts

        # Each run of cases with the same value becomes one leaf.
        values = self.values[:-1]
        run_starts = np.flatnonzero(np.diff(values, prepend=np.nan))
        run_fractions = np.add.reduceat(self.fractions[:-1], run_starts)
        nodes = list(map(_make_leaf, values[run_starts], run_fractions, strict=True))
        edges = cuts[run_starts[1:] - 1].tolist()
        if not edges:
            # The missing-value split needs a parent split, even for a constant function.
            half_leaf = _make_leaf(nodes[0].value, nodes[0].fraction / 2)
            nodes = [half_leaf, half_leaf]
            edges = [0.0]
        # Missing values go right at every ancestor, so repeating the last threshold isolates them.
        nodes[-1] = _make_split(self._missing_leaf, nodes[-1], missing_left=True, cut=edges[-1])

        def build_subtree(start: int, stop: int) -> Node:
            if stop - start == 1:
                return nodes[start]
            middle = (start + stop) // 2
            left = build_subtree(start, middle)
            return _make_split(left, build_subtree(middle, stop), cut=edges[middle - 1])

        return build_subtree(0, len(nodes))

    def to_categorical_tree(self) -> Node:
        """Return a tree of categorical splits, in which an unknown code goes left."""
        # Categories with equal values map to one leaf.
        values, leaf_by_code = np.unique(self.values[:-2], return_inverse=True)
        fractions = np.bincount(leaf_by_code, weights=self.fractions[:-2])
        # Leaf `i` has the codes `codes[bounds[i] : bounds[i + 1]]`.
        codes = leaf_by_code.argsort(kind="stable")
        bounds = np.append(0, np.bincount(leaf_by_code).cumsum())

        def build_subtree(start: int, stop: int) -> Node:
            if stop - start == 1:
                return _make_leaf(values[start], fractions[start])
            middle = (start + stop) // 2
            right_codes = np.sort(codes[bounds[middle] : bounds[stop]])
            left = build_subtree(start, middle)
            return _make_split(left, build_subtree(middle, stop), codes=right_codes)

        known = build_subtree(0, len(values))
        unknown = _make_leaf(self.values[-2], self.fractions[-2])
        # No known code reaches this split, so splitting on one sends only missing values right.
        unknown_or_missing = _make_split(unknown, self._missing_leaf, codes=codes[:1])
        return _make_split(unknown_or_missing, known, missing_left=True, codes=np.sort(codes))

    @property
    def _missing_leaf(self) -> Node:
        return _make_leaf(self.values[-1], self.fractions[-1])


# Returns an init model's step functions, given the categories of the target model file.
type Steps = Callable[[ColumnCategories], list[StepFunction]]


def iter_breadth_first(root: Node) -> Iterator[tuple[Node, int]]:
    """Yield each node with the index of its left child. The right child has the next index."""
    queue = [root]
    # The loop also visits the children that it appends.
    for node in queue:
        yield node, len(queue)
        queue.extend(node.children)


def _make_leaf(value: float, fraction: float) -> Node:
    return Node(value=float(value), fraction=max(float(fraction), _MIN_FRACTION))


def _make_split(
    left: Node,
    right: Node,
    *,
    missing_left: bool = False,
    cut: float = 0.0,
    codes: Array | None = None,
) -> Node:
    """Return the parent of `left` and `right`, with their weighted mean as its value."""
    fraction = left.fraction + right.fraction
    value = (left.value * left.fraction + right.value * right.fraction) / fraction
    return Node(value, fraction, (left, right), missing_left=missing_left, cut=cut, codes=codes)
