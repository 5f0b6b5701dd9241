"""The arrays of a skeleton that are parts of a composite array, and so mean nothing by themselves."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from asynctensor._trees.composites import ABOUT, KEY, SUBCLASS
from asynctensor._trees.describe import describe_tree
from asynctensor._trees.walk import PLAIN_TYPES, Branch, nodes, slots_in
from asynctensor._types import Skeleton


def is_composite(node: Skeleton) -> bool:
    return type(node) is Branch and node.kind == "tagged" and node.metadata in (KEY, SUBCLASS)


def branches(node: Skeleton) -> Iterator[Branch]:
    """All that it holds, inner ones first, and itself. A container of arrays alone costs no Python code for each."""
    if type(node) is Branch:
        if Branch in map(type, node.children):
            for child in node.children:
                yield from branches(child)
        yield node


def has_tags(node: Skeleton) -> bool:
    if type(node) is not Branch:
        return False
    return node.kind == "tagged" or (Branch in map(type, node.children) and any(map(has_tags, node.children)))


def composite_of_slots(skeleton: Skeleton) -> dict[int, list[Branch]]:
    """For each slot that is a part, the composites that it lies in, innermost first."""
    found: dict[int, list[Branch]] = {}
    for composite in filter(is_composite, branches(skeleton)):
        for slot in slots_in(composite):
            found.setdefault(slot, []).append(composite)
    return found


def differences(pairs: Iterable[tuple[str, Sequence[Branch], Sequence[Branch]]], role: str) -> list[str]:
    """For named parts, with their composites in a source and in `role`: where those are not of one kind."""
    problems = {}
    for name, sources, targets in pairs:
        for depth, (source, target) in enumerate(zip(sources, targets, strict=False), 1):
            if id(target) not in problems:
                given = _meaning(source)
                wanted = _meaning(target)
                whole = name.rsplit(".", depth)[0] if name.count(".") >= depth else ""
                problems[id(target)] = [
                    f"{repr(whole) if whole else 'the array'} has {key} {given.get(key)!r:.200}, "
                    f"but {wanted.get(key)!r:.200} in {role}"
                    for key in {**given, **wanted}
                    if given.get(key) != wanted.get(key)
                ]
    return [problem for each in problems.values() for problem in each]


def _meaning(composite: Branch) -> dict[str, Any]:
    fields = dict(zip(composite.keys, composite.children, strict=True))
    if type(about := fields.get(ABOUT)) is not Branch:
        return {"impl": fields.get("impl")}
    fields = dict(zip(about.keys, about.children, strict=True))
    meaning = {"class": str(fields.get("class")).partition(":")[2]}  # its module may move from release to release
    meaning["shape"] = getattr(fields.get("shape"), "children", None)  # type: ignore[assignment]
    for name, node in nodes(fields.get("context"), "context"):
        if isinstance(node, PLAIN_TYPES):
            meaning[name] = describe_tree(node, name)
        elif type(node) is not Branch:  # such as a dtype, which only a file takes apart
            meaning[name] = node
    return meaning
