"""Ranks side by side, and who is late.

Each rank is first reduced, on its own, to a small `RankDigest`. `merge` needs nothing but those.
"""

from tapeline.analysis.ranks.digest import digests_of
from tapeline.analysis.ranks.merge import merge
from tapeline.analysis.ranks.rows import Ranks
from tapeline.model.tables import Tables


def ranks_of(tables: Tables) -> Ranks:
    """Of a trace that is loaded already."""
    return merge(list(digests_of(tables.structure, tables.steps)), [])
