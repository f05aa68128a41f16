"""Convert parameters, a solver's state or networks to another file format.

The extensions name the formats: .safetensors, .h5, .protobuf, .nnp, .nntxt, .prototxt and, for
OUT, .onnx. Several inputs are joined, such as a network's .nntxt and its parameters.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from nnlayers.io.convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", type=Path, metavar="IN")
    parser.add_argument("target", type=Path, metavar="OUT")
    parser.add_argument("--network", help="the one to export to ONNX; by default the executor's")


def run(args: argparse.Namespace) -> int:
    try:
        written = convert(args.sources, args.target, args.network)
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        print(f"nnlayers convert: {error}", file=sys.stderr)
        return 1
    print(f"{args.target}: {written}")
    return 0
