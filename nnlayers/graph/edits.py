"""Serial numbers, which order the building of nodes and the changes to graphs."""

import itertools

next_serial = itertools.count(1).__next__


class _Edits:
    """Counts changes to graphs that a plan has seen. While it stands still, plans stay valid."""

    count = 0

    def note(self) -> None:
        self.count = next_serial()


edits = _Edits()
