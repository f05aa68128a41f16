"""Which files a new function gets, and what is in them."""

from __future__ import annotations

import keyword
import os
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import nnlayers.functions as F
from nnlayers.cli.checking import finite_domain
from nnlayers.cli.scaffold import python_text
from nnlayers.cli.scaffold.kernel_text import kernel
from nnlayers.cli.scaffold.python_text import literal
from nnlayers.graph.composite import Composite
from nnlayers.ir.limits import FormulaError
from nnlayers.notation.yaml_functions import Entry
from nnlayers.transforms.samples import guess_sample

_TEMPLATES = Path(__file__).with_name("templates")
_HOMES = {
    "Composite": "nnlayers.graph.composite",
    "elementwise": "nnlayers.graph.formula",
    "Kernel": "nnlayers.cuda.kernel",
    "loop_nest": "nnlayers.notation.loop_nest",
    "registered": "nnlayers.graph.registry",
    "Role": "nnlayers.graph.function",
    "Spec": "nnlayers.graph.spec",
    "Variable": "nnlayers.graph.variable",
}
_USED_NAMES = {*_HOMES, "Any", "F", "Path", "SAMPLES", "Sample", "math", "self"}
_USED_ATTRIBUTES = {*dir(Composite), "context", "kernel"}
_USED_IN_TEST = {"arrays", "extension", "nn", "np", "pytest", "values", "map", "tuple", "zip"}


class Package(NamedTuple):
    folder: Path
    #: As it is imported.
    name: str
    tests: Path

    @staticmethod
    def at(folder: Path, tests: Path | None) -> Package:
        """`tests` is by default beside the outermost package, or beside its `src`."""
        folder = top = folder.resolve()
        while (top.parent / "__init__.py").exists():
            top = top.parent
        parts = folder.relative_to(top.parent).parts
        if not all(part.isidentifier() for part in parts):
            raise ValueError(f"{folder} cannot be imported: name it with letters, digits and _")
        root = top.parent.parent if top.parent.name == "src" else top.parent
        default = root / ("tests/functions" if parts == ("nnlayers",) else "tests")
        return Package(folder, ".".join(parts), tests or default)

    @property
    def is_nnlayers(self) -> bool:
        return self.name == "nnlayers"

    def module(self, entry: Entry) -> str:
        return f"{self.name}{'.functions' if self.is_nnlayers else ''}.{entry.name}"


def files_for(entry: Entry, earlier: Mapping[str, Entry], package: Package) -> dict[Path, str]:
    """`earlier` has the formulas that the entry may call."""
    _check_names(entry, earlier, package)
    name = entry.name
    paths = [f"{name}.py", f"{name}_cuda.py", f"{name}.cu"]
    if package.is_nnlayers:
        paths = [f"functions/{name}.py", f"cuda/{name}.py", f"cuda/kernels/{name}.cu"]
    texts = [_definition(entry, earlier, package), _cuda(entry, package), kernel(entry)]
    files = {package.folder / path: text for path, text in zip(paths, texts, strict=True)}
    sample = guess_sample(entry.function)
    try:
        domain, shapes = finite_domain(sample), f"{sample.inputs}"
    except FormulaError:
        domain, shapes = (-2.0, 2.0), f"{sample.inputs}  # These do not fit the nest: change them."
    test = _fill("test", entry, module=package.module(entry), shapes=shapes, domain=domain)
    return files | {package.tests / f"test_{name}.py": test}


def write_new(files: Mapping[Path, str]) -> None:
    """Write all of `files` or none, and overwrite nothing."""
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise FileExistsError(f"nothing was written, since these exist: {', '.join(taken)}")
    written = []
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(text)
    except OSError:
        for path in written:
            path.unlink()
        raise


def _check_names(entry: Entry, earlier: Mapping[str, Entry], package: Package) -> None:
    name = entry.name
    words = {name, *entry.inputs, *entry.arguments}
    words |= {word for each in earlier.values() for word in (*each.inputs, *each.arguments)}
    if not entry.is_nest:
        words.update(re.findall(r"(?m)(?:^|;)\s*(\w+)\s*=", entry.text))
    reserved = {word for word in words if word in _USED_NAMES or not word.isascii()}
    reserved |= {*entry.arguments} & _USED_ATTRIBUTES
    reserved |= {_class_name(name)} & {*entry.inputs, *entry.arguments}
    if not name[0].isalpha() or name in _USED_IN_TEST or name in ("float", "int"):
        reserved.add(name)
    if reserved:
        listed = ", ".join(sorted(reserved))
        raise ValueError(f"{name}: the generated code cannot use the name {listed}: rename it")
    if package.is_nnlayers and name in vars(F):
        raise ValueError(f"F.{name} exists already: rename the entry")


def _class_name(name: str) -> str:
    camel = "".join(part[:1].upper() + part[1:] for part in name.split("_"))
    taken = camel in (name, *_USED_NAMES) or keyword.iskeyword(camel)
    return f"{camel}Layer" if taken else camel


def _fill(template: str, entry: Entry, **fields: object) -> str:
    text = string.Template((_TEMPLATES / f"{template}.txt").read_text(encoding="utf-8"))
    return text.substitute(fields, name=entry.name, Class=_class_name(entry.name)).rstrip() + "\n"


def _method(lines: Iterable[str]) -> str:
    return "\n        ".join(lines)


def _imports(names: Sequence[str], package: Package) -> list[str]:
    if package.is_nnlayers:
        return [f"from {_HOMES[name]} import {name}" for name in names]
    return [f"from nnlayers import {', '.join(sorted(names))}"]


def _definition(entry: Entry, earlier: Mapping[str, Entry], package: Package) -> str:
    name, inside = entry.name, package.is_nnlayers
    formulas = "".join(f"\n\n{text}\n" for text in python_text.formulas(entry, earlier))
    settings = [f"{key}=self.{key}" for key in entry.arguments]
    if entry.is_nest:
        operands = [f"{x}=inputs[{k}]" for k, x in enumerate(entry.inputs)]
        expand = python_text.nest_call(entry, earlier)
        call, count = "nest", len(entry.function._program.outputs)
    else:
        operands, expand = ["*inputs"], []
        call, count = python_text.formula_name(name), len(entry.results)
    call += f"({', '.join(operands + settings)})"
    expand.append(f"return ({call},)" if count == 1 else f"return tuple({call})")

    names = ["Composite", "Role", "Variable", "registered" if inside else "Sample"]
    names += ["elementwise"] * bool(formulas) + ["loop_nest"] * entry.is_nest
    imports = ["import math"] * ("math." in formulas) + ["from typing import Any", ""]
    imports += ["import nnlayers.functions as F"] * ("F." in formulas)
    sample = f"Sample({_class_name(name)}(), {guess_sample(entry.function).inputs})"
    ending = (
        f"\n\n#: For `nnlayers check`.\nSAMPLES = [{sample}]\n\n"
        f"from . import {name}_cuda  # noqa: E402, F401  Registers the subclass, and needs no GPU."
    )
    return _fill(
        "definition",
        entry,
        imports="\n".join(imports + sorted(_imports(names, package))),
        formulas=formulas,
        doc=python_text.docstring(entry.doc or f"The layer {name}."),
        init_parameters=", ".join(["self", *python_text.keywords(entry)]),
        init_body=_method([f"self.{key} = {key}" for key in entry.arguments] or ["pass"]),
        expand_body=_method(expand),
        decorator=f"@registered({literal(_class_name(name))})\n" if inside else "",
        parameters=python_text.signature(entry, entry.inputs, "Variable"),
        arguments=", ".join(entry.arguments),
        inputs=", ".join(entry.inputs),
        ending="" if inside else ending,
    )


def _cuda(entry: Entry, package: Package) -> str:
    inside, source = package.is_nnlayers, literal(f"{entry.name}.cu")
    imports = ["from pathlib import Path"] * (not inside) + ["from typing import Any", ""]
    base = f"import {_class_name(entry.name)}"
    if inside:
        imports += sorted(
            [f"from {package.module(entry)} {base}", *_imports(["Kernel", "Spec"], package)]
        )
    else:
        imports += ["from nnlayers import Spec", "from nnlayers.cuda import Kernel"]
        imports += ["", f"from .{entry.name} {base}"]
    constants = ['constants["SIZE"] = outputs[0].size']
    if entry.is_nest:
        shapes = enumerate(entry.inputs)
        constants = [f'constants["{x}_size"] = inputs[{k}].shape' for k, x in shapes]
    whole = [key for key in entry.arguments if key not in entry.launch_numbers]
    constants += [f'constants["{key}_"] = self.{key}' for key in whole]
    numbers = [f"real(self.{key})" for key in entry.launch_numbers]
    launch = ["real = self.context.wide_dtype.type"] * bool(numbers)
    launch.append(f"self.kernel({', '.join(['*inputs', '*outputs', *numbers])})")
    # Gradients are checked in float64.
    dtypes = ", ".join(map(literal, dict.fromkeys([*(t.name for t in entry.dtypes), "float64"])))
    return _fill(
        "cuda",
        entry,
        imports="\n".join(imports),
        source=source if inside else f"Path(__file__).with_name({source})",
        dtypes=f", dtypes=[{dtypes}]" if entry.dtypes else "",
        accepts="x.size > 0" if entry.is_nest else "x.shape == inputs[0].shape",
        constants=_method(constants),
        launch=_method(launch),
    )
