"""What solvers need from `nnlayers.io`, which fills it in when imported."""

from __future__ import annotations

from typing import Any, Protocol


class StateFiles(Protocol):
    def save(self, solver: Any, file: Any) -> None: ...

    def load(self, solver: Any, file: Any) -> None: ...

    def to_protobuf(self, solver: Any, optimizer: Any) -> None: ...

    def from_protobuf(self, solver: Any, optimizer: Any) -> None: ...


state_files: StateFiles
