"""Check gradients against finite differences, and print a table.

The status is 1 if any function fails.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter

from nnlayers.cli.checking import Status, Verdict, judge, plugin_samples, samples_in
from nnlayers.ext_utils import get_extension_context
from nnlayers.notation.parser import suggestion
from nnlayers.transforms.samples import Sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "module",
        nargs="?",
        metavar="MODULE",
        help="a module, a .py file or a .yaml file; by default, the functions of F",
    )
    add("--context", default="numpy", help="numpy (default), cpu, cuda, cudnn or another package's")
    add("--order", type=int, choices=[1, 2, 3], default=2, help="the highest order; default: 2")
    add("--only", nargs="+", metavar="NAME", help="check just these functions")


def _samples(args: argparse.Namespace) -> list[tuple[str, Sample]]:
    if args.module:
        samples = samples_in(args.module)
    else:
        from nnlayers.cli.built_in_samples import built_in_samples

        samples = built_in_samples() + plugin_samples()
    if not samples:
        raise ValueError(f"{args.module} has no formula, nest, Function class or list SAMPLES")
    names = [name for name, _ in samples]
    for name in args.only or ():
        if name not in names:
            raise ValueError(f"unknown function {name}: {suggestion(name, names)}")
    return [(name, sample) for name, sample in samples if name in (args.only or names)]


def _cells(verdict: Verdict) -> tuple[object, ...]:
    report = verdict.report
    figures = (report.checked, len(report.kinks), f"{report.worst:.1%}") if report else ("-",) * 3
    return (verdict.order or "-", *figures, verdict.status.value, verdict.note)


def run(args: argparse.Namespace) -> int:
    try:
        context = get_extension_context(args.context)
        samples = _samples(args)
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"nnlayers check: {error}", file=sys.stderr)
        return 2
    width = max(len("function"), *(len(name) for name, _ in samples))
    row = f"{{:{width}}}  {{:>5}}  {{:>6}}  {{:>5}}  {{:>15}}  {{:7}}  {{}}".format
    print(row("function", "order", "points", "kinks", "error/tolerance", "result", "").rstrip())
    counts: Counter[Status] = Counter()
    for name, sample in samples:
        verdict = judge(sample, context, args.order)
        counts[verdict.status] += 1
        print(row(name, *_cells(verdict)).rstrip(), flush=True)
    print(", ".join(f"{counts[s]} {s.value.lower()}" for s in Status), f"on {args.context}")
    return 1 if counts[Status.FAILED] else 0
