"""The rules that names must follow, so that whatever is saved also loads."""

from __future__ import annotations

from collections.abc import Collection, Iterable


def path_of(name: str) -> str:
    """Where a scope keeps `name`: slashes at its ends, and repeated ones, mean nothing."""
    return "/".join(filter(None, name.split("/")))


def scopes_of(paths: Iterable[str]) -> set[str]:
    return {path[:i] for path in paths for i, letter in enumerate(path) if letter == "/"}


def check_text(names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, got {name!r}")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the name {name!r} is not valid Unicode") from None


def check_parameter_names(names: Collection[str]) -> None:
    """Raise unless one scope can hold a parameter under each of `names`."""
    check_text(names)
    seen: dict[str, str] = {}
    for name in names:
        if not (path := path_of(name)):
            raise ValueError(f"a parameter has no name, only {name!r}")
        if path in seen:
            raise ValueError(f"{seen[path]!r} and {name!r} name the same parameter")
        seen[path] = name
    if clashes := seen.keys() & scopes_of(seen):
        raise ValueError(f"{min(clashes)!r} would be both a parameter and a scope")
