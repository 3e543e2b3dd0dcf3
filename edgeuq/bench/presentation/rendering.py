"""From a template to a page on the disk. Every report takes its look from `shared.html.jinja`."""

from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from edgeuq.atomic import atomic_file
from edgeuq.errors import needs_extra
from edgeuq.version import VERSION


def write_page(
    output: Path, package: str, name: str, filters: Mapping[str, Callable[..., str]], **values: Any
) -> None:
    with needs_extra("report", "Drawing a report"):
        import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= filters
    template = resources.files(package).joinpath(name).read_text("utf-8")
    page = environment.from_string(template).render(version=VERSION, **values)
    with atomic_file(output) as stream:
        stream.write(page.encode(errors="replace"))  # a file's name need not be valid Unicode
