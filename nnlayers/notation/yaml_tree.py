"""A YAML file as nodes that know their line, so that each error can point at one."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import yaml

from nnlayers.ir.expression import FormulaError
from nnlayers.notation.parser import suggestion

MAX_BYTES = 1 << 18
_MEND = (
    "Use plain spaces, not tabs, and put quotes around a formula that has `: ` or starts with a "
    "sign or a bracket"
)
_NULL = "tag:yaml.org,2002:null"


class Item:
    """One node. Its reader says what it must be, so YAML's own guesses at types play no part."""

    def __init__(self, path: Path, node: yaml.Node) -> None:
        self._path, self._node = path, node

    @staticmethod
    def read(path: Path) -> Item:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise FormulaError(f"{path} is larger than {MAX_BYTES // 1024} KiB: split it")
        try:
            node = yaml.compose(content, yaml.SafeLoader)
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise FormulaError(f"{path} is not YAML: {error}\n{_MEND}") from None
        except RecursionError:
            raise FormulaError(f"{path} nests too deep to be a list of functions") from None
        if node is None:
            raise FormulaError(f"{path} is empty: start an entry with `- name: ...`")
        return Item(path, node)

    def error(self, message: str) -> FormulaError:
        return FormulaError(f"{self._path}, line {self._node.start_mark.line + 1}: {message}")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def is_blank(self) -> bool:
        return bool(self._node.tag == _NULL)

    def text(self, what: str) -> str:
        if not isinstance(self._node, yaml.ScalarNode):
            raise self.error(f"{what} must be text: put it in quotes")
        return str(self._node.value)

    def number(self, what: str) -> float:
        """An int if it is written as one. YAML itself would take 1e-9 for text."""
        text = self.text(what).lower().replace(".inf", "inf").replace(".nan", "nan")
        try:
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        except ValueError:
            raise self.error(f"{what} must be a number, got {text[:40]!r}") from None

    def items(self) -> list[Item]:
        """Those of a list. Anything else counts as a list of itself."""
        nodes = self._node.value if isinstance(self._node, yaml.SequenceNode) else [self._node]
        return [Item(self._path, node) for node in nodes]

    def words(self, what: str) -> list[tuple[str, Item]]:
        """From `[a, b]` or `a, b`, each with its place."""
        return [(w.strip(), item) for item in self.items() for w in item.text(what).split(",")]

    def mapping(self, what: str, keys: Collection[str] | None = None) -> dict[str, Item]:
        """Given `keys`, it may have no others."""
        if not self.is_mapping:
            raise self.error(f"{what} must be pairs of `key: value`")
        found: dict[str, Item] = {}
        for key_node, value in self._node.value:
            place = Item(self._path, key_node)
            key = place.text("a key")
            if keys is not None and key not in keys:
                raise place.error(f"unknown key {key}: {suggestion(key, keys)}")
            if key in found:
                raise place.error(f"{key} is given twice: remove one")
            found[key] = Item(self._path, value)
        return found
