"""An option means the same in every verb that has it. Each verb is compared with `load`, and that with the truth."""

import asyncio
import collections
import inspect
import io
import itertools

import numpy as np
import pytest
import torch

import asynctensor as at

CHANNELS_LAST = (60, 1, 15, 3)  # the strides of "conv"


def state():
    embed = torch.arange(24.0).reshape(6, 4)
    conv = torch.arange(120.0).reshape(2, 3, 4, 5).to(memory_format=torch.channels_last)
    model = {"embed": embed, "conv": conv, "count": torch.arange(3), "head": embed}
    return {"model": model, "step": 7, "milestones": collections.Counter([2, 4])}


def blank(*, tied=True, dtype=torch.float32, without=(), **more):
    embed = torch.zeros(6, 4, dtype=dtype)
    model = {"embed": embed, "conv": torch.zeros(2, 3, 4, 5, dtype=dtype), "count": torch.zeros(3, dtype=torch.int64)}
    model["head"] = embed if tied else embed.clone()
    model = {name: array for name, array in model.items() if name not in without} | more
    return {"model": model, "step": 0, "milestones": collections.Counter([1])}


def strip(name):
    return name.removeprefix("model.")


def flat_blank():
    return blank()["model"] | {"step": 0}


# Each makes new arguments. A peer does not choose the framework, so `outcome` names one where a case does not.
CASES = {
    "plain": dict,
    "numpy": lambda: {"framework": "numpy"},
    "saved": lambda: {"framework": "saved"},
    "tensor": lambda: {"framework": "tensor"},
    "jax": lambda: {"framework": "jax", "rename": lambda name: None if "count" in name else name},
    "pinned": lambda: {"place": "pinned"},
    "dtype": lambda: {"dtype": "float16"},
    "keys": lambda: {"keys": ["model.head", "*.conv", "step"]},
    "keys that match nothing": lambda: {"keys": "nothing"},
    "rename": lambda: {"rename": strip},
    "rename that skips the first of a tie": lambda: {"rename": lambda name: None if "embed" in name else name},
    "rename that collides": lambda: {"rename": lambda name: "same"},
    "rename and keys": lambda: {"rename": strip, "keys": ["embed", "model.head"]},
    "slices": lambda: {"slices": lambda name, shape: np.s_[1:]},
    "slices that untie": lambda: {"slices": {"model.head": np.s_[:2]}},
    "slices that drop a dim": lambda: {"slices": {"model.conv": np.s_[1]}},
    "slices out of range": lambda: {"slices": {"model.conv": np.s_[9]}},
    "unverified": lambda: {"verify": False},
    "an unknown missing": lambda: {"missing": "skip"},
}
for role in "out", "like":
    CASES |= {
        f"{role}": lambda role=role: {role: blank()},
        f"{role}, untied": lambda role=role: {role: blank(tied=False)},
        f"{role}, renamed": lambda role=role: {role: flat_blank(), "rename": strip},
        f"{role} of another dtype": lambda role=role: {role: blank(dtype=torch.float16)},
        f"{role}, cast": lambda role=role: {role: blank(dtype=torch.float16), "cast": True},
        f"{role} and dtype": lambda role=role: {role: blank(dtype=torch.float16), "dtype": "float16"},
        f"{role} of another shape": lambda role=role: {role: blank(count=torch.zeros(4, dtype=torch.int64))},
        f"{role} with more": lambda role=role: {role: blank(new=torch.ones(2))},
        f"{role} with more, kept": lambda role=role: {role: blank(new=torch.ones(2)), "missing": "keep"},
        f"{role} with more, unselected": lambda role=role: {role: blank(new=torch.ones(2)), "keys": "model.[ceh]*"},
        f"{role} with less": lambda role=role: {role: blank(without=["conv"])},
        f"{role} with less, not strict": lambda role=role: {role: blank(without=["conv"]), "strict": False},
        f"{role}, sliced": lambda role=role: {
            role: blank(count=torch.zeros(2, dtype=torch.int64)),
            "slices": {"model.count": np.s_[1:]},
        },
    }

# How the names of the cases end that are errors.
REFUSED = ("nothing", "collides", "range", "missing", "another dtype", "another shape", "with more", "with less")


def described(tree, firsts=None, path=""):
    """Everything that a caller can tell of a result, with which arrays are the same memory."""
    firsts = {} if firsts is None else firsts
    if isinstance(tree, dict):
        return type(tree), {key: described(value, firsts, f"{path}.{key}") for key, value in tree.items()}
    if not hasattr(tree, "shape"):
        return tree
    tensor = at.as_tensor(tree)
    values = np.asarray(tensor)
    first = firsts.setdefault((values.ctypes.data, values.shape), path)
    return type(tree), str(tensor.place), values.dtype, values.strides, values.tolist(), first


def outcome(verb, options):
    """The result and what became of `out`, or else the error and the names that it lists."""
    options.setdefault("framework", "torch")
    try:
        result = verb(**options)
    except (ValueError, IndexError) as error:
        kind = at.MismatchError if isinstance(error, at.MismatchError) else type(error)
        return kind, getattr(error, "missing", None), getattr(error, "unexpected", None)
    return described(result), described(options.get("out"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    at.save(state(), folder / "a.safetensors").result()
    at.save(state(), folder / "shards", shard_bytes=100).result()
    at.save(state(), folder / "ours.pt").result()
    torch.save(state(), folder / "theirs.pt")
    with at.Checkpointer(folder / "steps") as checkpoints:
        checkpoints.save(1, state())
    with at.Publisher(folder / "published") as publisher:
        publisher.publish(state())
    return folder


@pytest.fixture(scope="module")
def verbs(folder):
    """Each with the function whose signature tells its options."""
    data = (folder / "a.safetensors").read_bytes()

    def load(name):
        return lambda **options: at.load(folder / name, **options).result(), at.load

    with at.Checkpointer(folder / "steps") as checkpoints, at.Subscriber(folder / "published") as subscriber:
        update = subscriber.fetch().result()
        yield {
            "load": load("a.safetensors"),
            "load of shards": load("shards"),
            "load of our torch file": load("ours.pt"),
            "load of PyTorch's file": load("theirs.pt"),
            "load of a step": load(checkpoints.path(1)),
            "restore": (lambda **options: checkpoints.restore(**options).result()[1], checkpoints.restore),
            "receive": (lambda **options: asyncio.run(at.receive(io.BytesIO(data), **options)), at.receive),
            "apply": (lambda **options: update.apply(**options).result(), update.apply),
        }


def has_options(function, options):
    return options.keys() <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize("case", CASES)
def test_the_verbs_agree(case, verbs):
    expected = outcome(verbs["load"][0], CASES[case]())
    assert isinstance(expected[0], type) == case.endswith(REFUSED)
    for name, (verb, function) in verbs.items():
        if name == "restore" and case.startswith("out with less"):  # it allocates what `out` lacks
            continue
        if has_options(function, CASES[case]()):
            assert outcome(verb, CASES[case]()) == expected, name


def test_each_option_of_load_has_a_case():
    tried = set(itertools.chain.from_iterable(make() for make in CASES.values()))
    not_about_the_result = {"src", "progress", "storage_options"}
    assert inspect.signature(at.load).parameters.keys() - tried == {"mmap", *not_about_the_result}


@pytest.mark.parametrize("case", [name for name, make in CASES.items() if has_options(at.TensorFile.stream, make())])
def test_stream_gives_the_tensors_of_load(case, folder):
    def tensors_of_load(**options):
        tree = at.load(folder / "a.safetensors", **{"rename": str} | options).result()
        return {name: value for name, value in tree.items() if hasattr(value, "shape")}

    def stream(**options):
        with at.open(folder / "a.safetensors") as file:
            return dict(file.stream(**options))

    assert outcome(stream, CASES[case]()) == outcome(tensors_of_load, CASES[case]())


@pytest.mark.parametrize("source", ["a.safetensors", "theirs.pt"])
@pytest.mark.parametrize("index", [..., np.s_[1:], np.s_[1]], ids=str)
@pytest.mark.parametrize("role", [None, "out", "like"])
@pytest.mark.parametrize("options", [{}, {"cast": True}, {"dtype": "float16"}, {"framework": "numpy"}], ids=str)
def test_read_gives_a_tensor_of_load(source, index, role, options, folder):
    def given():
        return torch.zeros(2, 3, 4, 5, dtype=torch.float16)[index]

    def load(**options):
        options |= {role: {"model.conv": given()}} if role else {}
        return at.load(folder / source, keys="model.conv", slices={"model.conv": index}, **options).result()[
            "model.conv"
        ]

    def read(**options):
        with at.open(folder / source) as file:
            return file.read("model.conv", index, **options, **({role: given()} if role else {})).result()

    assert outcome(read, dict(options)) == outcome(load, dict(options))


@pytest.mark.parametrize("case", ["plain", "numpy", "tensor", "pinned", "dtype", "out", "out, untied", "out, cast"])
def test_a_copy_gives_what_a_file_would(case, verbs):
    def copy(**options):
        return at.tensor_copy(state(), **options).result()

    assert outcome(copy, CASES[case]()) == outcome(verbs["load"][0], CASES[case]())


@pytest.mark.parametrize("source", ["a.safetensors", "shards", "theirs.pt"])
def test_a_mapping_gives_what_a_read_would(source, folder):
    assert described(at.load(folder / source, mmap=True).result()) == described(state())


def test_what_they_agree_on_is_what_was_saved(verbs):
    def load(case):
        return verbs["load"][0](**CASES[case]())

    saved = state()
    assert described(load("plain")) == described(load("like")) == described(saved)
    assert described(load("rename")) == described(saved.pop("model") | saved)
    for case in "slices", "dtype", "like, cast":
        model = load(case)["model"]
        assert (model["head"] is model["embed"], model["conv"].stride()) == (True, CHANNELS_LAST)
    for case in "slices that untie", "like, untied", "out, untied":
        model = load(case)["model"]
        assert model["head"].data_ptr() != model["embed"].data_ptr()
        assert model["head"][1].tolist() == model["embed"][1].tolist() == [4, 5, 6, 7]
    of_jax = load("jax")
    assert of_jax["model.head"] is not of_jax["model.embed"]
    assert load("like with more, kept")["model"]["new"].tolist() == [1, 1]
    assert load("like, renamed")["milestones"] == saved["milestones"]
    assert outcome(verbs["load"][0], CASES["out with more"]()) == (at.MismatchError, ["model.new"], [])
    assert outcome(verbs["load"][0], CASES["like with less"]()) == (at.MismatchError, [], ["model.conv"])
