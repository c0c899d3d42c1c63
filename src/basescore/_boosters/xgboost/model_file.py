"""Parsing and editing of XGBoost's model file, to store an init score in it.

A tree in the file is a dict of lists, most of which have an entry for each node. At a leaf,
`split_conditions` holds the leaf's value.
"""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import xgboost as xgb

from basescore._input.columns import lookup_codes
from basescore._math.step_trees import StepFunction, iter_breadth_first
from basescore._typing import Array, ColumnCategories, Floats

type Tree = dict[str, Any]

# The file's sentinels for the root's parent and for a leaf's children.
_NO_PARENT = 2**31 - 1
_NO_CHILD = -1
_FLOAT32_MAX = np.finfo(np.float32).max


class XGBoostModelJSON:
    """A copy of a model as parsed JSON, which the methods edit in place.

    `model` is the part that holds the trees, or gblinear's weights.
    """

    def __init__(self, booster: xgb.Booster) -> None:
        self._root = json.loads(booster.save_raw("json"))
        self.learner: dict[str, Any] = self._root["learner"]
        gradient_booster = self.learner["gradient_booster"]
        self.is_linear: bool = gradient_booster["name"] == "gblinear"
        self.model: dict[str, Any] = gradient_booster["model"]

    @property
    def tree_weights(self) -> list[float]:
        """Dart's weight for each tree, or ones for any other booster."""
        return list(self.model.get("weight_drop") or [1.0] * len(self.model["trees"]))

    @property
    def categories(self) -> dict[int, list[Any]]:
        """The stored categories of each categorical column, as integers or UTF-8 bytes."""
        categories = {}
        for index, column in enumerate(self.model.get("cats", {}).get("enc", [])):
            if column.get("offsets"):
                text = bytes(column["utf8_bytes"])
                spans = pairwise(column["offsets"])
                categories[index] = [text[start:stop] for start, stop in spans]
            elif column.get("values"):
                categories[index] = column["values"]
        return categories

    def recode_categories(self, old: ColumnCategories, new: ColumnCategories) -> None:
        """Replace the `old` categories with `new`, preserving every prediction.

        An unseen category follows the missing value branch.
        """
        old_codes = {
            index: lookup_codes(categories, new[index])
            for index, categories in old.items()
            if categories and categories != new[index]
        }
        if not old_codes:
            return
        self._store_categories(new)
        for tree in self.model["trees"]:
            _recode_splits(tree, old_codes)

    def treat_code_as_missing(self, code: float) -> None:
        """Route the category `code` to the missing value branch, in every categorical column."""
        old_codes = {}
        for index, categories in self.categories.items():
            codes = np.arange(len(categories))
            old_codes[index] = np.where(codes == code, -1, codes)
        for tree in self.model["trees"]:
            _recode_splits(tree, old_codes)

    def _store_categories(self, categories: ColumnCategories) -> None:
        """Store `categories`, with the sorted index that XGBoost uses for lookup."""
        stored = self.model["cats"]
        sorted_codes: list[list[int]] = [[] for _ in stored["enc"]]
        for index, column_categories in categories.items():
            column = stored["enc"][index]
            keys: list[Any] = list(column_categories)
            is_text = "offsets" in column
            if is_text:
                # Text is stored, and sorted, as UTF-8 bytes.
                keys = [category.encode() for category in keys]
                column["offsets"] = np.cumsum([0, *map(len, keys)]).tolist()
                column["utf8_bytes"] = list(b"".join(keys))
            else:
                column["values"] = keys
            sorted_codes[index] = sorted(range(len(keys)), key=keys.__getitem__)
        stored["feature_segments"] = np.cumsum([0, *map(len, sorted_codes)]).tolist()
        stored["sorted_idx"] = [code for codes in sorted_codes for code in codes]

    def scale_scores(self, factor: float) -> None:
        """Multiply the raw scores, excluding `base_score`, by `factor`."""
        if self.is_linear:
            self.model["weights"] = [factor * weight for weight in self.model["weights"]]
        else:
            for tree in self.model["trees"]:
                _rescale_leaves(tree, factor=factor)

    def add_intercept(self, shifts: Floats) -> None:
        """Add `shifts`, of shape (n_scores,), to the raw scores without changing `base_score`.

        They are added to gblinear's biases, or to the leaves of a binary model's first tree.
        """
        if self.is_linear:
            weights = np.array(self.model["weights"])
            # The biases follow the feature weights.
            weights[-len(shifts) :] += shifts
            self.model["weights"] = weights.tolist()
        else:
            leaf_shift = float(shifts[0]) / self.tree_weights[0]
            _rescale_leaves(self.model["trees"][0], intercept=leaf_shift)

    def fold_tree_weights(self, factor: float = 1.0) -> list[Tree]:
        """Multiply the leaves by `factor` and any dart weights, and return the trees."""
        for tree, weight in zip(self.model["trees"], self.tree_weights, strict=True):
            tree_factor = weight * factor
            if tree_factor != 1:
                _rescale_leaves(tree, factor=tree_factor)
        return list(self.model["trees"])

    def prepend_trees(self, trees: list[Tree]) -> float:
        """Prepend `trees` to a binary model, one per round, as shap requires.

        A single-leaf tree after the first is dropped, because the refresh updater would overwrite
        it. Return the sum of the dropped leaves, for the caller to add.
        """
        first, *others = [*trees, *self.fold_tree_weights()]
        retained = [first]
        dropped_values = []
        for tree in others:
            is_single_leaf = tree["left_children"][0] == _NO_CHILD
            if is_single_leaf:
                dropped_values.append(tree["split_conditions"][0])
            else:
                retained.append(tree)

        # Dart's weights are in the leaves now, so the result is a plain gbtree.
        self.model.pop("weight_drop", None)
        self.model |= {
            "trees": [tree | {"id": index} for index, tree in enumerate(retained)],
            "tree_info": [0] * len(retained),
            "iteration_indptr": list(range(len(retained) + 1)),
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(retained))},
        }
        self.learner["gradient_booster"]["name"] = "gbtree"
        # XGBClassifier would predict only up to `best_iteration`, which is now stale.
        for name in ("best_iteration", "best_score"):
            self.learner["attributes"].pop(name, None)
        return float(sum(dropped_values))

    def drop_unused_features(self, n_features: int) -> Array:
        """Drop the features that no tree splits on, and renumber the others.

        Return the sorted original indices of the retained features, which always include 0.
        """
        trees = self.model["trees"]
        split_features = [tree["split_indices"] for tree in trees]
        used_indices: Array = np.unique(np.concatenate([[0], *split_features]))
        # A pruned node is marked by an out-of-range feature index, which must be preserved.
        used_indices = used_indices[used_indices < n_features]
        for tree in trees:
            old = np.array(tree["split_indices"])
            new = np.where(old < n_features, used_indices.searchsorted(old), old)
            tree["split_indices"] = new.tolist()
            tree["tree_param"]["num_feature"] = str(len(used_indices))
        self.learner["learner_model_param"]["num_feature"] = str(len(used_indices))
        self.learner["feature_names"] = []
        self.learner["feature_types"] = []
        return used_indices

    def load_into(self, booster: xgb.Booster) -> xgb.Booster:
        """Replace the model of `booster` with this one, and return `booster`."""
        text = json.dumps(self._root, ensure_ascii=False)
        booster.load_model(bytearray(text, "utf-8"))
        return booster


def build_tree(steps: StepFunction, hessian: float, n_features: int) -> Tree:
    """Return the step function `steps` as a tree. `hessian` is the sum over the training rows."""
    root = steps.to_categorical_tree() if steps.cuts is None else steps.to_numeric_tree()
    traversal = list(iter_breadth_first(root))
    nodes = [node for node, _ in traversal]
    left_children = [left if node.children else _NO_CHILD for node, left in traversal]
    right_children = [_NO_CHILD if left == _NO_CHILD else left + 1 for left in left_children]
    # In breadth-first order, the nodes after the root are the two children of each split in turn.
    splits = [index for index, node in enumerate(nodes) if node.children]
    parents = [_NO_PARENT, *np.repeat(splits, 2).tolist()]

    # XGBoost sends `x < threshold` left, whereas a step function sends `x <= cut` left.
    cuts = np.array([node.cut for node in nodes], np.float32)
    thresholds = np.nextafter(cuts, _FLOAT32_MAX).tolist()
    conditions = [node.value for node in nodes]
    features = [0] * len(nodes)
    for index in splits:
        conditions[index] = thresholds[index]
        features[index] = steps.feature

    tree = {
        "base_weights": [node.value for node in nodes],
        "default_left": [int(node.missing_left) for node in nodes],
        "left_children": left_children,
        "right_children": right_children,
        "parents": parents,
        "loss_changes": [float(node.gain * hessian) for node in nodes],
        "split_conditions": conditions,
        "split_indices": features,
        "split_type": [int(node.codes is not None) for node in nodes],
        "sum_hessian": [node.fraction * hessian for node in nodes],
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(n_features),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
    }
    right_codes = {index: node.codes for index, node in enumerate(nodes) if node.codes is not None}
    _write_categorical_splits(tree, right_codes)
    return tree


def _rescale_leaves(tree: Tree, *, factor: float = 1.0, intercept: float = 0.0) -> None:
    """Multiply a tree's leaves by `factor` and add `intercept`, in place."""
    for node, child in enumerate(tree["left_children"]):
        if child == _NO_CHILD:
            value = tree["split_conditions"][node] * factor + intercept
            tree["split_conditions"][node] = value
            tree["base_weights"][node] = value


def _recode_splits(tree: Tree, old_codes: Mapping[int, Array]) -> None:
    """Rewrite the categorical splits of `tree` with new codes, in place.

    For each changed column, `old_codes` has an array of shape (n_new_categories,): each category's
    old code, or -1 if it had none. Such a category follows the missing value branch.
    """
    all_codes = np.array(tree["categories"], int)
    code_sets = np.split(all_codes, tree["categories_segments"][1:])
    # Not strict: for a tree with no categorical split, np.split still gives one empty set.
    right_codes = dict(zip(tree["categories_nodes"], code_sets, strict=False))
    for node, codes in right_codes.items():
        column_codes = old_codes.get(tree["split_indices"][node])
        if column_codes is None:
            continue
        old_right = codes if tree["default_left"][node] else [-1, *codes]
        goes_right = np.isin(column_codes, old_right)
        if goes_right.any():
            right_codes[node] = np.flatnonzero(goes_right)
        else:
            # XGBoost rejects an empty set, so use a code that no category has.
            right_codes[node] = np.array([len(column_codes)])
    _write_categorical_splits(tree, right_codes)


def _write_categorical_splits(tree: Tree, right_codes: Mapping[int, Array]) -> None:
    """Write the categorical splits of `tree`, given each node's codes for the right branch."""
    sizes = [len(codes) for codes in right_codes.values()]
    tree["categories"] = [code for codes in right_codes.values() for code in codes.tolist()]
    tree["categories_nodes"] = list(right_codes)
    tree["categories_sizes"] = sizes
    tree["categories_segments"] = np.cumsum([0, *sizes])[:-1].tolist()
