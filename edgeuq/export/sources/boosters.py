"""XGBoost, LightGBM and CatBoost: each one's converter, and the categories that it codes itself."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from edgeuq.errors import EdgeuqError, needs_extra
from edgeuq.modalities.tabular.cells import Categories

LIBRARIES = ("xgboost", "lightgbm", "catboost")


def library_of(estimator: Any) -> str | None:
    modules = (each.__module__.partition(".")[0] for each in type(estimator).__mro__)
    return next((name for name in modules if name in LIBRARIES), None)


def convert_booster(model: Any, width: int, scratch: Path) -> Any:
    """A graph that takes float32 [rows, width]."""
    if (library := library_of(model)) == "catboost":
        _refuse_own_categories(model)
        model.save_model(str(path := scratch / "catboost.onnx"), format="onnx")
        return onnx.load(path)
    with needs_extra("trees", "Exporting a fitted estimator"):
        import onnxmltools
        from onnxmltools.convert.common.data_types import FloatTensorType

    inputs = [("rows", FloatTensorType([None, width]))]
    model = copy.deepcopy(model)
    if library == "lightgbm":
        if hasattr(model, "classes_"):  # the converter fails on bool, and the names are known
            model._classes = np.arange(len(model.classes_))
        return onnxmltools.convert_lightgbm(model, initial_types=inputs, zipmap=False)
    _booster(model).feature_names = None  # the converter reads only f0, f1, ...
    graph = onnxmltools.convert_xgboost(model, initial_types=inputs)
    settings = json.loads(_booster(model).save_config())["learner"]
    if (targets := int(settings["learner_model_param"]["num_target"])) > 1:
        _share_out_trees(graph, targets, settings)
    return graph


def _share_out_trees(graph: Any, targets: int, settings: dict[str, Any]) -> None:
    """XGBoost's trees take turns among several targets, and its converter sums them all."""
    trees = graph.graph.node[0]
    if trees.op_type != "TreeEnsembleRegressor":
        raise EdgeuqError(
            "XGBoost's converter cannot write a classifier of several labels. Train it inside "
            "scikit-learn's MultiOutputClassifier."
        )
    own = {each.name: each for each in trees.attribute}
    own["n_targets"].i = graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = targets
    own["target_ids"].ints[:] = [tree % targets for tree in own["target_treeids"].ints]
    own["base_values"].floats[:] = json.loads(settings["learner_model_param"]["base_score"])


def register_booster(step: Any) -> None:
    """Lets scikit-learn's converter write one that lies inside another estimator, of a copy."""
    if (library := library_of(step)) not in ("xgboost", "lightgbm"):
        return
    from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm
    from skl2onnx import update_registered_converter
    from skl2onnx.common import shape_calculator as shapes

    convert = convert_lightgbm
    if library == "xgboost":
        from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost

        convert, _booster(step).feature_names = convert_xgboost, None
    shape, options = shapes.calculate_linear_regressor_output_shapes, {"split": None}
    if hasattr(step, "predict_proba"):
        shape = shapes.calculate_linear_classifier_output_shapes
        options = dict.fromkeys(("nocl", "zipmap", "raw_scores"))
    update_registered_converter(type(step), type(step).__name__, shape, convert, options=options)


def own_categories(model: Any, frame: Any) -> tuple[Any, list[Categories]]:
    """The frame with the model's own lists in its columns of categories, and those lists."""
    from pandas import CategoricalDtype
    from pandas.api.types import is_numeric_dtype

    named = [at for at, dtype in enumerate(frame.dtypes) if not is_numeric_dtype(dtype)]
    lists: dict[int, list[Any]] = {}
    coded: dict[int, list[int]] = {}  # columns that hold their codes already
    if (library := library_of(model)) == "catboost":
        _refuse_own_categories(model)
    elif library == "lightgbm":
        booster = _booster(model)
        if len(stored := booster.pandas_categorical or []) != len(named):
            raise EdgeuqError(
                f"The model was fitted on {len(stored)} columns of the dtype `category`, and the "
                f"example has {len(named)}. Give it the dtypes of the training frame."
            )
        lists = dict(zip(named, stored, strict=True))
        described = booster.dump_model(num_iteration=1)["feature_infos"]
        for at, name in enumerate(booster.feature_name()):
            if at not in lists and (seen := described.get(name, {}).get("values")):
                coded[at] = seen
    else:
        booster = _booster(model)
        kinds = [at for at, kind in enumerate(booster.feature_types or ()) if kind == "c"]
        stored = booster.get_categories(export_to_arrow=True).to_arrow() if kinds else None
        lists = {
            at: _whole_names(own, frame.iloc[:, at])
            for at, (_, own) in enumerate(stored or ())
            if own is not None
        }
        coded = {at: [] for at in kinds if at not in lists}
    categories = [Categories.of(at, known) for at, known in lists.items()]
    for at, seen in coded.items():  # neither library stores them all
        known = sorted(code for code in {*seen, *frame.iloc[:, at].dropna()} if code >= 0)
        categories.append(Categories.of(at, known, known))
    dtypes = {frame.columns[at]: CategoricalDtype(known) for at, known in lists.items()}
    is_known = [
        frame[name].isin(own.categories) | frame[name].isna() for name, own in dtypes.items()
    ]
    for column in (each for each in is_known if each.mean() < 0.5):
        raise EdgeuqError(
            f"Most of the example's {column.name!r} are not the model's categories. Give rows "
            "like those that it was trained on."
        )
    frame = frame[np.all(is_known, axis=0)] if is_known else frame
    as_values = frame.astype(dict.fromkeys(dtypes, object))
    return as_values.astype(dtypes), sorted(categories, key=lambda each: each.column)


def _whole_names(stored: Any, column: Any) -> list[Any]:
    """XGBoost cuts the UTF-8 of a frame's names at their counts of characters, which garbles any
    list that is not ASCII. The example's then stands in, if it gives the same pieces."""
    if str(stored.type) != "string":
        return list(stored.to_pylist())
    pieces = stored.cast("binary").to_pylist()
    names = column.astype("category").cat.categories.astype(str).tolist()
    is_cut_so = list(map(len, names)) == list(map(len, pieces))
    if (is_cut_so and "".join(names).encode().startswith(b"".join(pieces))) or (
        [name.encode() for name in names] == pieces
    ):
        return list(names)
    if not all(map(bytes.isascii, pieces)):
        raise EdgeuqError(
            f"XGBoost does not keep the names of the categories in {column.name!r} whole, since "
            "they are not ASCII. Give the example's column the dtype that it had in training."
        )
    return [piece.decode() for piece in pieces]


def _booster(model: Any) -> Any:
    return (
        model.get_booster() if hasattr(model, "get_booster") else getattr(model, "booster_", model)
    )


def _refuse_own_categories(model: Any) -> None:
    if model.get_cat_feature_indices() or model.get_text_feature_indices():
        raise EdgeuqError(
            "CatBoost cannot write its own categories or texts as ONNX. Train it on encoded "
            "columns, as the last step of a pipeline with a OneHotEncoder, or train XGBoost or "
            "LightGBM, whose own categories are taken."
        )
