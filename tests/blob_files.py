"""Data files for the tiny MLP."""

from tests.blobs import blobs


def write_blobs(path, rows, seed=0, labelled=True):
    """The classes are a, b and c."""
    lines = ["x1,x2,x3,x4" + ",label" * labelled]
    for row, index in zip(*blobs(rows, seed), strict=True):
        lines.append(",".join([*map(str, row), *["abc"[index]] * labelled]))
    path.write_text("\n".join(lines))
    return path
