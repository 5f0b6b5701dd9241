"""Save and load one workload in turns with the peers and with the disk's ceiling."""

from functools import partial

from asynctensor._cli import ceilings
from asynctensor._runtime.settings import round_up
from benchmarks import peers
from benchmarks.measure import evict, in_turns, warm

CEILING = "ceiling"


def report(title, times, nbytes):
    print(
        f"{title}, {nbytes / 1e6:.0f} MB",
        *(f"  {name:28}{each.rate(nbytes):32}{each}" for name, each in times.items()),
        sep="\n",
        flush=True,
    )
    return {name: each.median for name, each in times.items()}


def compare_saves(folder, state, savers, rounds, *, keep=True, ceiling=True):
    """Each leaves its file under its own name, unless the disk is to be spared."""
    nbytes = peers.nbytes_of(state)
    contenders = {name: partial(save, folder / name) for name, save in savers.items()}
    if ceiling:
        contenders[CEILING] = lambda: ceilings.write(folder / CEILING, round_up(nbytes, ceilings.BLOCK_BYTES))

    def after(name, _):
        (evict if keep else peers.remove)(folder / name)

    return report("durable save", in_turns(contenders, rounds, lambda name: peers.remove(folder / name), after), nbytes)


def compare_loads(folder, state, loaders, rounds, *, cold, finish=lambda: None):
    paths = {name: folder / saver for name, (saver, _) in loaders.items()} | {CEILING: folder / "asynctensor"}
    contenders = {
        name: lambda load=load, name=name: (load(paths[name]), finish())[0] for name, (_, load) in loaders.items()
    }
    contenders[CEILING] = lambda: ceilings.read(paths[CEILING], direct=cold)
    unchecked = set(loaders)

    def check(name, result):
        if name in unchecked:
            unchecked.remove(name)
            peers.check_equal(name, result, state)

    times = in_turns(
        contenders, rounds, lambda name: (evict if cold else warm)(paths[name]), check, 2 * peers.nbytes_of(state)
    )
    return report("cold load" if cold else "warm load", times, peers.nbytes_of(state))
