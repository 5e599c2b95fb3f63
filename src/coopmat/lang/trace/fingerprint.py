"""A key that changes whenever anything that a kernel can read at compile time does, and keeps nothing alive."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from types import MethodType
from typing import Any

from coopmat.cache import Bounded
from coopmat.lang.trace.reads.search import find_reads
from coopmat.lang.trace.reads.tape import Tape

# One function's code may be called with objects of several kinds.
_TAPES_EACH = 8
# Newest first. A tape checks all that it assumes, so a reused id does no harm.
_tapes: Bounded[list[Tape]] = Bounded(1024)


def fingerprint(
    function: Any, arguments: Sequence[Any] | None = None, keywords: Mapping[str, Any] | None = None
) -> Hashable:
    """Equal for calls that trace alike: of two lambdas from one line that read equal values, say.

    None stands for an argument that the caller keys for itself. With no `arguments`, that is so for all of them.
    """
    inner = function.__func__ if type(function) is MethodType else function
    site: Hashable = id(getattr(inner, "__code__", None) or type(inner))
    values = [function]
    if arguments is not None:
        site = site, len(arguments), *(keywords or ())
        values += *arguments, *(keywords or {}).values()
    tapes = _tapes.get(site, ())
    for tape in tapes:
        if (key := tape.replay(values.copy())) is not None:
            return key
    tape = find_reads(function, arguments, keywords).tape
    key = tape.finish()
    _tapes.put(site, [tape, *tapes][:_TAPES_EACH])
    return key
