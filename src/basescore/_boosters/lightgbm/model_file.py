"""Parsing and editing of LightGBM's model file, to store an init score in it.

A tree is a block of `name=values` lines, with a value for each split or for each leaf. Splits are
numbered from the root, which is 0. A child is a split's index, or `~k` for leaf `k`.
"""

import copy
import json
import re
from dataclasses import dataclass
from typing import Self

import lightgbm as lgb
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from basescore._boosters.lightgbm.params import Params
from basescore._boosters.model import check_intercept
from basescore._input.columns import lookup_codes
from basescore._math.step_trees import StepFunction, iter_breadth_first
from basescore._typing import Array, ColumnCategories, Intercept, Kwargs, Label

# Maps each field name to its text.
type Tree = dict[str, str]

_END_OF_TREES = "\nend of trees\n"
_CATEGORIES_PREFIX = "\npandas_categorical:"
# The fields that hold raw scores. Only a linear tree has `leaf_const`.
_SCORE_FIELDS = ("leaf_value", "internal_value", "leaf_const")

# The bits of a split's `decision_type`.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_ZERO_IS_MISSING = 4
_NAN_IS_MISSING = 8

# SHAP weights leaves by integer row counts, so fractions are scaled to this many rows.
_NOMINAL_ROW_COUNT = 1e9
_COUNTS_PER_ROW = 10
# A set of category codes is stored as the bits of little-endian, unsigned 32-bit words.
_WORD_DTYPE = "<u4"
_WORD_BITS = 32


@dataclass
class LightGBMModelFile:
    """A header, the trees, the training parameters, and each pandas column's categories."""

    header: dict[str, str]
    trees: list[Tree]
    footer: str
    categories: list[list[Label]] | None

    @classmethod
    def from_booster(cls, booster: lgb.Booster, rounds: int | None = -1) -> Self:
        """Parse `rounds` rounds of `booster`: all for -1, and up to the best iteration for None."""
        text = booster.model_to_string(num_iteration=rounds)
        body, _, tail = text.partition(_END_OF_TREES)
        footer, _, categories = tail.rpartition(_CATEGORIES_PREFIX)
        blocks = re.split(r"\nTree=\d+\n", body)
        header, *trees = map(_parse_block, blocks)
        # Edits invalidate the trees' byte lengths, which are optional.
        header.pop("tree_sizes", None)
        return cls(header=header, trees=trees, footer=footer, categories=json.loads(categories))

    def __str__(self) -> str:
        parts = []
        for name, value in self.header.items():
            # Some lines of the header, such as "average_output", are a bare name.
            parts.append(f"{name}={value}\n" if value else f"{name}\n")
        parts.append("\n")
        for index, tree in enumerate(self.trees):
            parts.append(f"Tree={index}\n")
            parts.extend(f"{name}={values}\n" for name, values in tree.items())
            parts.append("\n")
        parts += [_END_OF_TREES, self.footer, _CATEGORIES_PREFIX, json.dumps(self.categories), "\n"]
        return "".join(parts)

    @property
    def is_linear(self) -> bool:
        """Whether any leaf has a linear model."""
        return any(map(_is_linear, self.trees))

    def scale_scores(self, factor: float) -> None:
        """Multiply the raw scores by `factor`."""
        if factor == 1:
            return
        for tree in self.trees:
            names = [name for name in (*_SCORE_FIELDS, "leaf_coeff") if name in tree]
            scaled = {name: read_field(tree, name) * factor for name in names}
            write_fields(tree, **scaled)

    def add_intercept(self, intercept: Intercept) -> None:
        """Add `intercept` to the first round's trees, where LightGBM stores its default one."""
        if "average_output" in self.header:
            raise ValueError("A boosting='rf' model averages its trees, so it has no intercept.")
        n_scores = int(self.header["num_tree_per_iteration"])
        shifts = check_intercept(intercept, n_scores)
        for tree, shift in zip(self.trees, shifts, strict=False):
            names = [name for name in _SCORE_FIELDS if name in tree]
            shifted = {name: read_field(tree, name) + shift for name in names}
            # LightGBM also sets shrinkage to 1 with its intercept, so that `refit` preserves it.
            write_fields(tree, shrinkage=1, **shifted)

    def set_row_counts(self, leaves: Array) -> None:
        """Count the rows in each node from `leaves`, of shape (n_rows, n_trees)."""
        for tree, tree_leaves in zip(self.trees, leaves.T, strict=True):
            n_leaves = int(tree["num_leaves"])
            # SHAP divides by the counts, so an empty leaf gets a fraction of a row.
            leaf_counts = _COUNTS_PER_ROW * np.bincount(tree_leaves, minlength=n_leaves) + 1
            # A child `~k` indexes leaf k from the end, and every child comes after its parent.
            counts = [0] * (n_leaves - 1) + leaf_counts[::-1].tolist()
            left = read_field(tree, "left_child", int).tolist()
            right = read_field(tree, "right_child", int).tolist()
            for split in reversed(range(n_leaves - 1)):
                counts[split] = counts[left[split]] + counts[right[split]]
            write_fields(tree, leaf_count=leaf_counts, internal_count=counts[: n_leaves - 1])

    def prepend_trees(self, trees: list[Tree], intercept: float = 0.0) -> None:
        """Prepend `trees` to a binary model, and add `intercept`.

        A single-leaf tree after the first is dropped, and its value is added to the intercept.
        """
        first, *others = trees + self.trees
        leaf_values = [float(tree["leaf_value"]) for tree in others if _is_constant(tree)]
        self.trees = [first] + [tree for tree in others if not _is_constant(tree)]
        self.add_intercept(intercept + sum(leaf_values))

    def set_link(self, params: Kwargs) -> Kwargs:
        """Set the link to the logistic function or softmax, and return matching `params`."""
        n_scores = int(self.header["num_tree_per_iteration"])
        if n_scores == 1:
            objective = "binary"
            self.header["objective"] = "binary sigmoid:1"
        else:
            objective = "multiclass"
            self.header["objective"] = f"multiclass num_class:{n_scores}"
        self.set_parameter("objective", objective)
        self.set_parameter("sigmoid", "1")
        return Params(params).drop("sigmoid", "objective") | {"objective": objective}

    def set_categories(self, categories: ColumnCategories) -> None:
        """Replace the pandas categories with `categories`, preserving every prediction."""
        for (feature, new), old in zip(categories.items(), self.categories or [], strict=True):
            if list(new) == old:
                continue
            old_codes = lookup_codes(old, new)
            only_appended = list(new[: len(old)]) == old
            for tree in self.trees:
                if _is_step_function(tree, feature):
                    tree.update(_rebuild_step_tree(tree, feature, old_codes))
                else:
                    _recode_splits(tree, feature, old_codes, only_appended)
        if categories:
            self.categories = [list(new) for new in categories.values()]

    def set_parameter(self, name: str, value: str) -> None:
        """Set the training parameter `name` in the footer to `value`."""
        self.footer = re.sub(rf"\n\[{name}: .*\]\n", f"\n[{name}: {value}]\n", self.footer)

    def to_booster(self, params: Kwargs) -> lgb.Booster:
        """Return a new Booster with a copy of `params`."""
        booster = lgb.Booster(model_str=str(self))
        # The file records the parameters of training, which an edit may have made stale.
        booster.params = copy.deepcopy(params)
        return booster


def read_field(tree: Tree, field: str, dtype: DTypeLike = np.float64) -> Array:
    """Return `field` of `tree` as an array, which is empty if the field is absent."""
    return np.array(tree.get(field, "").split(), dtype=dtype)


def write_fields(tree: Tree, **fields: ArrayLike) -> Tree:
    """Write `fields` into `tree` in place, at full precision, and return `tree`."""
    for name, values in fields.items():
        numbers = np.ravel(values).tolist()
        tree[name] = " ".join(map(repr, numbers))
    return tree


def build_tree(steps: StepFunction, hessian: float) -> Tree:
    """Return the step function `steps` as a tree. `hessian` is the sum over the training rows."""
    traversal = list(iter_breadth_first(steps.to_numeric_tree()))
    nodes = [node for node, _ in traversal]
    splits = [node for node in nodes if node.children]
    # The index in `nodes` of each split's left child. The right child follows it.
    left_indices = np.array([left for node, left in traversal if node.children], dtype=np.intp)

    is_leaf = np.array([not node.children for node in nodes])
    is_split = ~is_leaf
    # In the file, splits are numbered 0, 1, 2 and so on, and leaves -1, -2, -3.
    numbers = np.where(is_leaf, -is_leaf.cumsum(), is_split.cumsum() - 1)
    values = np.array([node.value for node in nodes])
    fractions = np.array([node.fraction for node in nodes])
    n_rows = np.rint(fractions * _NOMINAL_ROW_COUNT).astype(np.int64)
    return write_fields(
        {},
        num_leaves=is_leaf.sum(),
        num_cat=0,
        split_feature=[steps.feature] * len(splits),
        # LightGBM excludes a split with zero gain from its feature importances.
        split_gain=[node.gain * hessian for node in splits],
        threshold=[node.cut for node in splits],
        decision_type=[_NAN_IS_MISSING + _DEFAULT_LEFT * node.missing_left for node in splits],
        left_child=numbers[left_indices],
        right_child=numbers[left_indices + 1],
        leaf_value=values[is_leaf],
        leaf_weight=fractions[is_leaf] * hessian,
        leaf_count=n_rows[is_leaf],
        internal_value=values[is_split],
        internal_weight=fractions[is_split] * hessian,
        internal_count=n_rows[is_split],
        is_linear=0,
        shrinkage=1,
    )


def _parse_block(block: str) -> dict[str, str]:
    fields = {}
    for line in block.split("\n"):
        if line:
            # A line with no "=" has an empty value.
            name, _, value = line.partition("=")
            fields[name] = value
    return fields


def _is_linear(tree: Tree) -> bool:
    return "leaf_const" in tree


def _is_constant(tree: Tree) -> bool:
    return tree["num_leaves"] == "1" and not _is_linear(tree)


def _is_step_function(tree: Tree, feature: int) -> bool:
    """Return True if `tree` has only numeric splits on `feature`, as `build_tree` produces."""
    decision_types = read_field(tree, "decision_type", int) & ~_DEFAULT_LEFT
    if len(decision_types) == 0 or _is_linear(tree):
        return False
    is_numeric = decision_types == _NAN_IS_MISSING
    is_on_feature = read_field(tree, "split_feature", int) == feature
    return bool(np.all(is_numeric & is_on_feature))


def _rebuild_step_tree(tree: Tree, feature: int, old_codes: Array) -> Tree:
    """Return the step function `tree`, rebuilt for the new category codes of `feature`.

    `old_codes`, of shape (n_new_categories,), has each category's code in `tree`, or -1 if absent.
    `_recode_splits` would give the same predictions, but would store a bitset for every split.
    """
    # A step function has two additional cases: an unseen code and a missing value.
    leaves = _find_leaves(tree, np.append(old_codes, [-1, -1]))
    n_rows = read_field(tree, "leaf_count")
    # A leaf's rows are divided equally among the cases that reach it.
    n_cases_in_leaf = np.bincount(leaves)[leaves]
    fractions = n_rows[leaves] / n_rows.sum() / n_cases_in_leaf
    values = read_field(tree, "leaf_value")[leaves]
    steps = StepFunction(feature, values=values, fractions=fractions, cuts=None)
    return build_tree(steps, hessian=read_field(tree, "leaf_weight").sum())


def _find_leaves(tree: Tree, codes: Array) -> Array:
    """Return the leaf index in the step function `tree` for each of `codes`. -1 is missing."""
    left = read_field(tree, "left_child", int)
    right = read_field(tree, "right_child", int)
    thresholds = read_field(tree, "threshold")
    missing_left = (read_field(tree, "decision_type", int) & _DEFAULT_LEFT) > 0

    # All codes start at the root, and descend one level per iteration.
    nodes = np.zeros(len(codes), dtype=np.intp)
    while (is_at_split := nodes >= 0).any():
        splits = nodes[is_at_split]
        active_codes = codes[is_at_split]
        is_below = active_codes <= thresholds[splits]
        goes_left = np.where(active_codes < 0, missing_left[splits], is_below)
        nodes[is_at_split] = np.where(goes_left, left[splits], right[splits])
    return ~nodes


def _recode_splits(tree: Tree, feature: int, old_codes: Array, only_appended: bool) -> None:
    """Rewrite the splits on `feature` in place, so that each category reaches the same leaf.

    `old_codes`, of shape (n_new_categories,), has each category's code in `tree`, or -1 if absent.
    An absent category follows the missing value branch. `only_appended` is True if the old codes
    are unchanged, in which case most splits need no rewrite.
    """
    if feature in read_field(tree, "leaf_features", int):
        raise ValueError(
            f"A linear_tree model uses the codes of feature {feature}, whose categories changed, "
            "so the two models cannot be merged. Restore the original categories."
        )
    splits = np.flatnonzero(read_field(tree, "split_feature", int) == feature)
    if len(splits) == 0:
        return
    decision_types = read_field(tree, "decision_type", int)
    left = read_field(tree, "left_child", int)
    right = read_field(tree, "right_child", int)
    thresholds = read_field(tree, "threshold")
    bitsets = _read_bitsets(tree)

    for split in splits:
        decision_type = decision_types[split]
        threshold = thresholds[split]
        if decision_type & _CATEGORICAL:
            if not only_appended:
                # The threshold of a categorical split is the index of its bitset.
                index = int(threshold)
                goes_left = np.isin(old_codes, _unpack_bitset(bitsets[index]))
                bitsets[index] = _pack_bitset(goes_left)
            continue

        # An ordered categorical column has numeric splits.
        missing_left = _sends_missing_left(decision_type, threshold)
        appended_go_right = only_appended and threshold < old_codes.max() + 1
        if appended_go_right and not missing_left:
            continue

        # No threshold separates the new codes, so the split becomes a categorical one.
        is_missing = old_codes < 0
        if decision_type & _ZERO_IS_MISSING:
            is_missing |= old_codes == 0
        goes_left = np.where(is_missing, missing_left, old_codes <= threshold)
        if missing_left:
            # A categorical split can only send missing values right, so swap the children.
            left[split], right[split] = right[split], left[split]
            goes_left = ~goes_left
        decision_types[split] = _CATEGORICAL | _NAN_IS_MISSING
        thresholds[split] = len(bitsets)
        bitsets.append(_pack_bitset(goes_left))

    write_fields(
        tree, decision_type=decision_types, left_child=left, right_child=right, threshold=thresholds
    )
    _write_bitsets(tree, bitsets)


def _sends_missing_left(decision_type: int, threshold: float) -> bool:
    """Return True if a numeric split with `decision_type` sends missing values left."""
    if decision_type & (_ZERO_IS_MISSING | _NAN_IS_MISSING):
        return bool(decision_type & _DEFAULT_LEFT)
    # A split with no missing value type treats missing values as zero.
    return threshold >= 0


def _read_bitsets(tree: Tree) -> list[Array]:
    """Return, for each categorical split, the bitset of the codes that go left."""
    words = read_field(tree, "cat_threshold", _WORD_DTYPE)
    ends = read_field(tree, "cat_boundaries", int)[1:]
    # The segment after the last boundary is empty.
    return np.split(words, ends)[:-1]


def _write_bitsets(tree: Tree, bitsets: list[Array]) -> None:
    if not bitsets:
        return
    boundaries = np.cumsum([0, *map(len, bitsets)])
    words = np.concatenate(bitsets)
    write_fields(tree, num_cat=len(bitsets), cat_boundaries=boundaries, cat_threshold=words)


def _unpack_bitset(words: Array) -> Array:
    """Return the codes whose bits are set in `words`."""
    bits = np.unpackbits(words.view(np.uint8), bitorder="little")
    return np.flatnonzero(bits)


def _pack_bitset(is_member: Array) -> Array:
    """Return the mask `is_member`, indexed by code, packed into 32-bit words."""
    n_padding = _WORD_BITS - len(is_member) % _WORD_BITS
    padded = np.pad(is_member, (0, n_padding))
    return np.packbits(padded, bitorder="little").view(_WORD_DTYPE)
