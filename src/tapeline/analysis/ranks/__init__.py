"""Ranks side by side, and who is late.

Each rank is first reduced, on its own, to a small `RankDigest`. `merge` needs nothing but those.
"""

from tapeline.analysis.ranks.digest import digests_of
from tapeline.analysis.ranks.merge import merge
from tapeline.analysis.ranks.rows import Ranks
from tapeline.model.run import Run


def ranks_of(run: Run) -> Ranks:
    """Of a trace that is loaded already."""
    return merge(digests_of(run), [])
