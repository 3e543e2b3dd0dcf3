"""A data frame, saved in every dialect that is read. Each writer gives a name and the bytes."""

import csv
import gzip
import io
import json

import numpy as np
import pandas as pd


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def by_pandas(name, **options):
    return lambda frame: (name, saved(frame.to_csv, **options))


def by_r(name, sep, row_names=True, dec=".", csv_style=False):
    """As R's manual describes write.table, and with `csv_style`, write.csv."""

    def cell(value):
        if pd.isna(value):
            return "NA"
        if isinstance(value, str):
            return '"' + value.replace('"', '""' if csv_style else '\\"') + '"'
        return str(value).upper() if isinstance(value, bool) else repr(value).replace(".", dec)

    def write(frame):
        rows = [[""] * (csv_style and row_names) + list(frame.columns)]
        for number, row in enumerate(frame.astype(object).to_numpy().tolist(), 1):
            rows.append([str(number)] * row_names + row)
        return name, "".join(sep.join(map(cell, row)) + "\n" for row in rows).encode()

    return write


def by_savetxt(name, between_names, **options):
    def write(frame):
        header = between_names.join(frame.columns)
        return name, saved(np.savetxt, frame.to_numpy(float), header=header, **options)

    return write


def as_json(name, **options):
    return lambda frame: (name, frame.to_json(double_precision=15, **options).encode())


def _titled(frame):
    return "a.csv", b"Exported on Monday\n\n" + saved(frame.to_csv, index=False) + b",,\n\n"


def _saved_twice(frame):
    again = frame.reset_index(names="Unnamed: 0")
    return "a.csv", saved(again.to_csv)


def _npz(frame):
    inputs = frame.drop(columns="label")
    arrays = {"X": inputs.to_numpy(float), "feature_names": list(inputs.columns)}
    return "a.npz", saved(np.savez, **arrays, y=frame["label"].to_numpy())


TABLES = {
    "pandas": by_pandas("a.csv"),
    "pandas without an index": by_pandas("a.csv", index=False),
    "pandas twice": _saved_twice,
    "pandas, tabs": by_pandas("a.tsv", sep="\t"),
    "pandas, bars": by_pandas("a.csv", sep="|"),
    "pandas, all quoted": by_pandas("a.csv", quoting=csv.QUOTE_ALL),
    "pandas, decimal commas": by_pandas("a.csv", sep=";", decimal=","),
    "pandas, unknown suffix": by_pandas("a.dat"),
    "Excel's CSV": by_pandas("a.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "Excel's Unicode text": by_pandas(
        "a.txt", index_label="n", sep="\t", encoding="utf-16", lineterminator="\r\n"
    ),
    "gzip": lambda frame: ("a.csv.gz", gzip.compress(saved(frame.to_csv), mtime=0)),
    "a title": _titled,
    "write.csv": by_r("a.csv", ",", csv_style=True),
    "write.csv2": by_r("a.csv", ";", dec=",", csv_style=True),
    "write.table": by_r("a.txt", " "),
    "write.table without row names": by_r("a.txt", " ", row_names=False),
    "write.table, tabs": by_r("a.tsv", "\t"),
    "write.table, commas": by_r("a.csv", ","),
    "JSON Lines": as_json("a.jsonl", orient="records", lines=True),
    "a JSON array": as_json("a.json", orient="records"),
    "an indented JSON array": as_json("a.json", orient="records", indent=2),
    "JSON by column": as_json("a.json"),
    "JSON by row": as_json("a.json", orient="index"),
    "JSON, split": as_json("a.json", orient="split"),
    "JSON with a schema": as_json("a.json", orient="table"),
    "a JSON array, unknown suffix": lambda frame: (
        "a.out",
        json.dumps(frame.to_dict("records"), indent=1).replace("NaN", "null").encode(),
    ),
    "Parquet": lambda frame: ("a.parquet", saved(frame.to_parquet)),
    "xlsx": lambda frame: ("a.xlsx", saved(frame.to_excel)),
    "xlsx, further down": lambda frame: (
        "a.xlsx",
        saved(frame.to_excel, index=False, startrow=2, startcol=1),
    ),
}
OF_NUMBERS = {
    "savetxt": by_savetxt("a.txt", " "),
    "savetxt, commas": by_savetxt("a.csv", ",", delimiter=","),
    "savetxt, spaced names": by_savetxt("a.csv", " ", delimiter=","),
    "savetxt, names with commas": by_savetxt("a.txt", ", ", footer="the end"),
    "savetxt, no comment mark": by_savetxt("a.txt", " ", comments=""),
    "npz": _npz,
    "npz by column": lambda frame: (
        "a.npz",
        saved(np.savez_compressed, **{name: frame[name].to_numpy() for name in frame}),
    ),
    "a record array": lambda frame: ("a.npy", saved(np.save, frame.to_records(index=False))),
}
