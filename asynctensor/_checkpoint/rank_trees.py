"""Choose the tree that each rank gets from a step of many ranks. `dcp_state.py` has the terms.

With as many ranks as were saved, each gets its own. Otherwise each gets the first's, which `per_rank` must allow if
any value differed. Partial names go to the ranks whose `out` has them, so that a pipeline can be cut anew. With as
many ranks, that is done only if a rank needs a name that it did not save, since an object's entries come and go.
"""

from typing import Literal, NamedTuple, TypeAlias

from asynctensor._errors import MismatchError
from asynctensor._formats.checkpoint.dcp_metadata import Contents
from asynctensor._formats.checkpoint.dcp_state import State, Trees
from asynctensor._interop.matching import listed
from asynctensor._io.sources.dcp_part import Part
from asynctensor._trees.walk import nodes
from asynctensor._types import Skeleton

PerRank: TypeAlias = Literal["own", "first"]


class Asked(NamedTuple):
    names: frozenset[str]  # of all that a rank's `out` or `like` has, with the objects' states
    needed: frozenset[str]  # those that lie outside the objects, or are parameters of modules


class Choice(NamedTuple):
    rank: int  # whose values
    left_out: frozenset[str] | None = None  # of all the ranks' names. None stands for that rank's tree as it is


def checked_per_rank(per_rank: PerRank) -> PerRank:
    if per_rank not in ("own", "first"):
        raise ValueError(f"per_rank is {per_rank!r:.80}; it must be 'own' or 'first'")
    return per_rank


def choose_trees(state: State, what: str, per_rank: PerRank, asked: list[Asked]) -> list[Choice]:
    """On the first rank. `asked` is by rank."""
    trees = Trees(state, what)
    union = trees.union()
    wanted = {name for name in union.partial if any(name in each.names for each in asked)}
    keeps_own = per_rank == "own" and len(asked) == len(state.ranks)
    if per_rank == "own" and not keeps_own:
        differing = [*union.differing, *(name for name in union.partial if name not in wanted)]
        if differing:
            raise MismatchError(
                f"{what} was saved by {len(state.ranks)} ranks and is restored by {len(asked)}, but these differed "
                f"between the ranks: {listed(list(map(repr, differing)))}. "
                'per_rank="first" gives every rank those of the first',
                unexpected=differing,
            )
    ranks = list(range(len(asked))) if keeps_own else [0] * len(asked)
    if not union.partial:
        return [Choice(rank) for rank in ranks]
    held = {rank: _names(trees.of_rank(rank)) for rank in set(ranks)}
    if keeps_own and all(wanted.intersection(asked[rank].needed) <= held[rank] for rank in ranks):
        return [Choice(rank) for rank in ranks]
    choices = []
    for rank, own in zip(ranks, asked, strict=True):
        unasked = [name for name in union.partial if name not in own.names]
        choices.append(Choice(rank, frozenset(name for name in unasked if name in wanted or name not in held[rank])))
    return choices


def chosen_part(contents: Contents, what: str, choice: Choice) -> Part:
    assert contents.state is not None
    trees = Trees(contents.state, what)
    if choice.left_out is None:
        skeleton = trees.of_rank(choice.rank)
    else:
        skeleton = trees.union(choice.rank).skeleton
    return Part.of_view(contents, trees.view(skeleton, choice.rank, contents.items, choice.left_out or ()))


def _names(skeleton: Skeleton) -> set[str]:
    return {name for name, _ in nodes(skeleton)}
