"""Fitted models of scikit-learn, XGBoost, LightGBM and CatBoost, through their own converters."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, OptionError, needs_extra
from edgeuq.export.sources.boosters import (
    LIBRARIES,
    convert_booster,
    library_of,
    own_categories,
    register_booster,
)
from edgeuq.export.sources.files import is_plain_pickle
from edgeuq.export.sources.libraries import explained
from edgeuq.export.sources.onnx_files import SCIKIT_LEARN
from edgeuq.export.sources.source import Estimator, Source, StoredLabels
from edgeuq.graph.columns import GAP_TEXT
from edgeuq.graph.edit import IR_VERSION, OPSET
from edgeuq.modalities.tabular.cells import Categories, name_of_value
from edgeuq.modalities.text.reader import TextReader
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import fold
from edgeuq.tables.sources import open_table, stated_format
from edgeuq.tables.table import show_all

_MOST_ROWS = 50_000  # of the example


def is_estimator(source: Any) -> bool:
    modules = {each.__module__.partition(".")[0] for each in type(source).__mro__}
    return not modules.isdisjoint({"sklearn", *LIBRARIES}) and hasattr(type(source), "predict")


def saved_estimator(source: Any, trust_pickle: bool) -> Any:
    """The fitted model in a file of joblib or pickle. Any other source comes back as it is."""
    if not isinstance(source, str | os.PathLike) or not is_plain_pickle(path := Path(source)):
        return source
    if not trust_pickle:
        raise OptionError(
            f"{path} is a pickle, which can run any code as it loads. If you trust it, add "
            f"{option('--trust-pickle')}. Or convert its model with skl2onnx, and give that file."
        )
    with needs_extra("trees", "Exporting a fitted estimator"):
        import joblib
    with explained(f"Cannot load {path}", "Install the libraries that saved it."):
        found = joblib.load(path)
    if not is_estimator(found):
        raise EdgeuqError(
            f"{path} holds a {type(found).__name__}. Give a fitted model of scikit-learn, "
            "XGBoost, LightGBM or CatBoost, or a file from torch.save."
        )
    return found


def _as_pandas_reads_it(path: Path, reading: ReadOptions, has_categories: bool) -> Any:
    """As the model's own training most likely did."""
    import pandas

    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r")
    with open_table(path, stated_format(path, reading, {}), TextReader(), reading) as table:
        separator = table.separator if table else None
    if path.suffix.lower() in (".parquet", ".pq"):
        frame = pandas.read_parquet(path)
    elif separator:
        header = 0 if reading.header else None
        frame = pandas.read_csv(
            path, sep=separator, header=header, encoding=reading.encoding, nrows=_MOST_ROWS
        )
    else:
        raise OptionError(
            f"A fitted estimator's rows must be CSV, Parquet or .npy. Save {path} so."
        )
    texts = frame.select_dtypes(["object", "string"]).columns if has_categories else ()
    return frame.astype(dict.fromkeys(texts, "category"))


def load_estimator(given: Any, example: Any, reading: ReadOptions, scratch: Path) -> Source:
    with needs_extra("trees", "Exporting a fitted estimator"):
        import skl2onnx  # noqa: F401
    name, estimator = type(given).__name__, getattr(given, "best_estimator_", given)
    is_pipeline = len(getattr(estimator, "steps", ())) > 1
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    library, categories = library_of(last), list[Categories]()
    with explained(
        f"{name} does not run on the example", "Fit it, and give rows as it takes them."
    ):
        if isinstance(example, str | os.PathLike):
            example = _as_pandas_reads_it(Path(example), reading, bool(library) and not is_pipeline)
        frame, is_named = _own_columns(estimator, example)
        if library and not is_pipeline:
            frame, categories = own_categories(last, frame)

        def predict(rows: Any) -> Array:
            return _predict(estimator, rows if is_named else rows.to_numpy())

        predict(frame[:2])
    with explained(f"Cannot convert {name} to ONNX", "Replace that step with a simpler one."):
        if not library:
            graph, columns = _convert_pipeline(estimator, frame)
        elif is_pipeline:
            graph, columns = _convert_pipeline(estimator[:-1], frame)
            features = estimator[:-1].transform(frame[:2] if is_named else frame[:2].to_numpy())
            # XGBoost takes what a sparse matrix leaves out for missing.
            zero_is_gap = library == "xgboost" and hasattr(features, "toarray")
            _append(graph, convert_booster(last, features.shape[1], scratch), zero_is_gap)
        else:
            graph, columns = convert_booster(last, frame.shape[1], scratch), list(frame.columns)
    onnx.save(graph, path := scratch / "estimator.onnx")
    classes = np.ravel(getattr(estimator, "classes_", ())) if _has_one_label(estimator) else ()
    is_regressor = hasattr(last, "fit") and not hasattr(last, "predict_proba") and not len(classes)
    return Source(
        description=name,
        form=SCIKIT_LEARN if is_pipeline or not library else library,
        onnx_path=path,
        labels=StoredLabels(tuple(map(_class_name, classes))) if len(classes) else None,
        output_kind="value" if is_regressor else None,
        estimator=Estimator(
            library=library or SCIKIT_LEARN,
            predict=predict,
            example=frame,
            columns=tuple(columns),
            is_named=is_named,
            categories=tuple(categories),
        ),
    )


def _has_one_label(estimator: Any) -> bool:
    return not isinstance(getattr(estimator, "classes_", None), list)


def _class_name(label: Any) -> str:
    return name_of_value(label.item() if isinstance(label, np.generic) else label)


def _own_columns(estimator: Any, example: Any) -> tuple[Any, bool]:
    """The example as a frame of the model's columns, in its order, and whether they have names."""
    import pandas

    if hasattr(example, "to_pandas"):  # Polars and Arrow
        example = example.to_pandas()
    if hasattr(example, "toarray"):
        example = example[:_MOST_ROWS].toarray()
    if (
        not isinstance(example, pandas.DataFrame | np.ndarray)
        or example.ndim != 2
        or not len(example)
    ):
        raise OptionError(
            "A fitted estimator is checked on rows as its `predict` takes them. Give such rows as "
            f"{option('--example')}: a file, a data frame or an array, such as the training rows."
        )
    frame = pandas.DataFrame(example[:_MOST_ROWS]).reset_index(drop=True)
    numbers = frame.infer_objects().select_dtypes("number")  # texts keep their None
    frame[numbers.columns] = numbers
    names = _feature_names(estimator)
    if names and not isinstance(example, np.ndarray):
        found = {fold(str(column)): column for column in frame.columns}  # LightGBM renames some
        own = [name if name in frame.columns else found.get(fold(name)) for name in names]
        if missing := [name for name, column in zip(names, own, strict=True) if column is None]:
            raise EdgeuqError(
                f"The example lacks the model's columns {show_all(missing)}. Add them."
            )
        frame = frame[own]
    elif names:
        frame.columns = names
    return frame, all(isinstance(column, str) for column in frame.columns)


def _feature_names(estimator: Any) -> list[str]:
    """Empty where the library only numbered them."""
    for attribute in ("feature_names_in_", "feature_names_", "feature_names", "feature_name"):
        if (found := getattr(estimator, attribute, None)) is not None:
            names = list(map(str, found() if callable(found) else found))
            numbers = [name.removeprefix("Column_") for name in names]
            return [] if numbers == list(map(str, range(len(names)))) else names
    return []


def _predict(estimator: Any, rows: Any) -> Array:
    if library_of(estimator) == "xgboost" and hasattr(estimator, "inplace_predict"):
        return np.asarray(estimator.inplace_predict(rows)).reshape(len(rows), -1)
    method = next(
        n for n in ("predict_proba", "decision_function", "predict") if hasattr(estimator, n)
    )
    outputs = getattr(estimator, method)(rows)
    if isinstance(outputs, list):  # for each of several labels
        outputs = np.column_stack([each[:, -1] for each in outputs])
    return np.asarray(outputs, np.float64).reshape(len(rows), -1)


def _convert_pipeline(estimator: Any, frame: Any) -> tuple[Any, list[Any]]:
    """The graph, and the columns that it takes. Those that a pipeline drops are not among them."""
    from pandas.api.types import is_numeric_dtype
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    estimator = copy.deepcopy(estimator)
    steps = list(_steps(estimator))
    for step in steps:
        _spell_gaps_as_text(step)
        register_booster(step)
    dtypes = [getattr(dtype, "categories", frame[name]) for name, dtype in frame.dtypes.items()]
    are_texts = [not is_numeric_dtype(each) for each in dtypes]
    picks_columns = any(hasattr(step, "transformers_") for step in steps)
    if any(are_texts) and not picks_columns and not any(hasattr(s, "categories_") for s in steps):
        raise EdgeuqError(
            f"The converter cannot write the categories that {type(estimator).__name__} takes "
            "itself. Train a pipeline that starts with a OneHotEncoder, or XGBoost or LightGBM."
        )
    inputs = [("rows", FloatTensorType([None, frame.shape[1]]))]
    if any(are_texts) or picks_columns:
        kinds = (StringTensorType if is_text else FloatTensorType for is_text in are_texts)
        inputs = [(str(n), kind([None, 1])) for n, kind in zip(frame.columns, kinds, strict=True)]
    graph = convert_sklearn(
        estimator, initial_types=inputs, target_opset={"": OPSET, "ai.onnx.ml": 3}
    )
    if len(inputs) < frame.shape[1]:
        return graph, list(frame.columns)
    read = {name for node in graph.graph.node for name in node.input}
    kept = [
        pair for pair in zip(graph.graph.input, frame.columns, strict=True) if pair[0].name in read
    ]
    del graph.graph.input[:]
    graph.graph.input.extend(value for value, _ in kept)
    return graph, [column for _, column in kept]


def _steps(estimator: Any) -> Iterator[Any]:
    yield estimator
    for inner in (*getattr(estimator, "steps", ()), *getattr(estimator, "transformers_", ())):
        yield from _steps(inner[1])
    for inner in (
        *getattr(estimator, "estimators_", ()),
        *getattr(estimator, "calibrated_classifiers_", ()),
    ):
        yield from _steps(
            getattr(inner, "estimator", inner) if hasattr(inner, "calibrators") else inner
        )


def _spell_gaps_as_text(step: Any) -> None:
    """The converter refuses an imputer of texts whose gap is NaN, as by default it is."""
    fills = getattr(step, "statistics_", ())
    is_gap = getattr(step, "missing_values", "")
    if any(isinstance(fill, str) for fill in fills) and not isinstance(is_gap, str):
        step.missing_values = GAP_TEXT
    for known in getattr(step, "categories_", ()):
        if known.dtype == object:
            known[[each is None for each in known]] = np.nan


def _append(front: Any, back: Any, zero_is_gap: bool) -> None:
    """The graph of a pipeline's last step, to that of the others."""
    back, helper = onnx.compose.add_prefix(back, "last/"), onnx.helper
    features, taken = front.graph.output[0].name, back.graph.input[0].name
    nodes = [helper.make_node("Cast", [features], [taken], to=onnx.TensorProto.FLOAT)]
    if zero_is_gap:
        nodes = [
            helper.make_node("Cast", [features], ["dense"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Constant", [], ["zero"], value_float=0.0),
            helper.make_node("Constant", [], ["gap"], value_float=np.nan),
            helper.make_node("Equal", ["dense", "zero"], ["is_zero"]),
            helper.make_node("Where", ["is_zero", "gap", "dense"], [taken]),
        ]
    front.graph.node.extend([*nodes, *back.graph.node])
    front.graph.initializer.extend(back.graph.initializer)
    del front.graph.output[:], front.opset_import[:]
    front.graph.output.extend(back.graph.output)
    front.opset_import.extend(
        [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 3)]
    )
    front.producer_name, front.ir_version = back.producer_name, IR_VERSION
