"""Write the class, the CUDA subclass, the .cu file and a test for each entry of a YAML file.

They work as written, and are a start for tuning. No file is overwritten.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from nnlayers.cli.scaffold.files import Package, files_for, write_new
from nnlayers.notation.parser import suggestion
from nnlayers.notation.yaml_functions import Entry, read_entries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=Path, metavar="SPEC.yaml", help="as for nn.load_functions")
    add(
        "--package",
        type=Path,
        metavar="DIR",
        help="your package, or nnlayers in its source tree; by default, the package that holds "
        "the spec, or else a new one named after it",
    )
    add("--tests", type=Path, metavar="DIR", help="default: tests, beside the package")
    add("--only", nargs="+", metavar="NAME", help="write just these entries")


def _chosen(entries: list[Entry], only: list[str] | None) -> list[Entry]:
    names = [entry.name for entry in entries]
    for name in only or ():
        if name not in names:
            raise ValueError(f"unknown entry {name}: {suggestion(name, names)}")
    if not entries:
        raise ValueError("the spec has no entry: start one with `- name: ...`")
    return [entry for entry in entries if entry.name in (only or names)]


def _default_package(spec: Path) -> Path:
    return (
        spec.parent if spec.with_name("__init__.py").exists() else Path(spec.stem.replace("-", "_"))
    )


def _next_steps(entries: list[Entry], package: Package) -> list[str]:
    if package.is_nnlayers:
        return [
            f"Add to {package.folder / 'functions/__init__.py'}:",
            *(f"    from {package.module(entry)} import *" for entry in entries),
        ]
    return [
        "To reach them through F, add to your pyproject.toml:",
        '    [project.entry-points."nnlayers.functions"]',
        *(f'    {entry.name} = "{package.module(entry)}:{entry.name}"' for entry in entries),
    ]


def run(args: argparse.Namespace) -> int:
    try:
        entries = read_entries(args.spec)
        chosen = _chosen(entries, args.only)
        package = Package.at(args.package or _default_package(args.spec), args.tests)
        marker = package.folder / "__init__.py"
        files = {} if marker.exists() else {marker: ""}
        earlier: dict[str, Entry] = {}
        for entry in entries:
            if any(entry is other for other in chosen):
                new = files_for(entry, earlier, package)
                if shared := files.keys() & new.keys():
                    raise ValueError(f"two entries need the file {shared.pop()}: rename one")
                files |= new
            if not entry.is_nest:
                earlier[entry.name] = entry
        write_new(files)
    except (OSError, ValueError) as error:
        print(f"nnlayers new-function: {error}", file=sys.stderr)
        return 2
    print(*(f"wrote {path}" for path in files), *_next_steps(chosen, package), sep="\n")
    return 0
