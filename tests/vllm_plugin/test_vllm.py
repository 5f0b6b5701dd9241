"""The plug-in in the real vLLM. `make test-vllm` runs these, in an environment of their own."""

import shutil
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import asynctensor as at
from tests.support import ROOT, run_python
from tests.vllm_plugin.engine import assert_same_parameters, configure, discard_weights, following, join_ranks, load

# isort: split
import vllm  # only now, when `engine` has given it its settings
from vllm.triton_utils import HAS_TRITON

RELEASE = int(vllm.__version__.split(".")[1])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    if RELEASE >= 34 and not HAS_TRITON:
        pytest.skip("from 0.34 on, vLLM builds no model on an x86 CPU without triton-cpu")
    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, **sizes)).bfloat16().save_pretrained(folder)
    join_ranks(configure(folder, "auto"), tmp_path_factory.mktemp("ranks") / "rendezvous")
    return folder


@pytest.fixture
def one_rank(monkeypatch):
    """For tests that run in every release, and so without vLLM's config and process groups."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for module in ("loader", "updates"):
        for name in ("get_tp_group", "get_pp_group"):
            monkeypatch.setattr(
                f"asynctensor.integrations._vllm.{module}.{name}", lambda: SimpleNamespace(world_size=1)
            )


def variant(tiny, folder, weights=None):
    folder.mkdir()
    shutil.copy(tiny / "config.json", folder)
    if weights is not None:
        save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.usefixtures("tiny")
def test_a_model_from_the_hub_has_the_default_loaders_parameters():
    name, before = "HuggingFaceTB/SmolLM2-135M-Instruct", at.statistics().routes.get("file->cpu", 0)
    assert_same_parameters(load(configure(name, "asynctensor", revision="main")), load(configure(name, "auto")))
    assert at.statistics().routes["file->cpu"] - before > 260e6


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_other_forms_of_a_folder(tiny, tmp_path, form):
    folder, weights = variant(tiny, tmp_path / "model"), load_file(tiny / "model.safetensors")
    if form == "shards":
        at.save(weights, folder, shard_bytes=200_000).result()
    else:
        torch.save(weights, folder / "pytorch_model.bin")
    assert_same_parameters(load(configure(folder, "asynctensor")), load(configure(tiny, "auto")))


def test_an_unfilled_parameter_is_an_error(tiny, tmp_path):
    weights = load_file(tiny / "model.safetensors")
    del weights["model.norm.weight"]
    with pytest.raises(ValueError, match=r"not initialized.*model\.norm\.weight"):
        load(configure(variant(tiny, tmp_path / "model", weights), "asynctensor"))


def test_damage_is_found_unless_verify_is_off(tiny, tmp_path):
    file = variant(tiny, tmp_path / "model") / "model.safetensors"
    at.save(load_file(tiny / "model.safetensors"), file).result()
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    with pytest.raises(at.ChecksumError):
        load(configure(file.parent, "asynctensor"))
    load(configure(file.parent, "asynctensor", model_loader_extra_config={"verify": False}))


def test_secondary_weights_come_with_their_prefix(tiny):
    from vllm.model_executor.model_loader import get_model_loader

    config = configure(tiny, "asynctensor")
    loader = get_model_loader(config.load_config)
    model = SimpleNamespace(secondary_weights=[loader.Source(str(tiny), None, prefix="draft.")])
    names = list(load_file(tiny / "model.safetensors"))
    given = [name for name, _ in loader.get_all_weights(config.model_config, model)]
    assert sorted(given) == sorted([*names, *(f"draft.{name}" for name in names)])


@pytest.mark.parametrize(
    ("filesystem", "strategy", "prefetches"),
    [
        ("nfs4", None, True),
        ("lustre", None, True),
        ("ext4", None, False),
        ("ext4", "prefetch", True),
        ("nfs", "eager", True),
    ],
)
def test_vllm_prefetches_as_with_its_own_loader(tmp_path, monkeypatch, one_rank, filesystem, strategy, prefetches):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader, weight_utils

    weights = {f"w{number}": torch.full((1000,), float(number)) for number in range(3)}
    at.save(weights, tmp_path, shard_bytes=4000).result()
    monkeypatch.setattr(weight_utils, "_get_fs_type", lambda _: filesystem)
    monkeypatch.setattr(weight_utils, "_prefetch_all_checkpoints", prefetch := mock.Mock())
    loader = get_model_loader(LoadConfig(load_format="asynctensor", safetensors_load_strategy=strategy))
    before = at.statistics().routes.get("file->cpu", 0)
    given = dict(loader.get_all_weights(SimpleNamespace(model=str(tmp_path), revision=None), torch.nn.Module()))
    torch.testing.assert_close(given, weights)
    assert at.statistics().routes["file->cpu"] - before == 12_000
    shards = sorted(map(str, tmp_path.glob("*.safetensors")))
    assert [call.args[0] for call in prefetch.call_args_list] == ([shards] if prefetches else [])


@pytest.mark.parametrize("release", ["0.31.2", "0.37.0", "1.32.0", "dev"])
def test_another_release_is_refused_at_the_start(tmp_path, monkeypatch, one_rank, release):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    monkeypatch.setattr(vllm, "__version__", release)
    with pytest.raises(RuntimeError, match=f"support vLLM 0.32 to 0.36, but this is vLLM {release}"):
        get_model_loader(LoadConfig(load_format="asynctensor"))
    with pytest.raises(RuntimeError, match="support vLLM"), following(tmp_path, None, None):
        pass


def test_registering_does_not_import_the_package():
    ran = run_python("""
        import os, sys
        os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", VLLM_TARGET_DEVICE="cpu")
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        assert "_asynctensor_vllm" in sys.modules and "asynctensor" not in sys.modules
    """)
    assert ran.returncode == 0, ran.stderr


def test_an_unread_tensor_acts_as_the_tensor_would(tmp_path):
    from asynctensor.integrations._vllm.unread import unread_tensors

    values = torch.arange(48.0).reshape(6, 8)
    at.save({"w": values}, tmp_path / "w").result()
    uses = [
        lambda w: torch.empty(2, 3).copy_(w.narrow(0, 1, 4)[1:3].narrow(-1, 5, 3)),
        lambda w: torch.cat([w[:2], w[4:]]).T.half(),
        lambda w: torch.tensor(w[2:, 1].tolist()),
        lambda w: (w[1:3].mul_(2), torch.empty(3, 8).copy_(w[:3]))[1],
        lambda w: torch.tensor([len(w[1:]), w.ndim, w.size(1), w[:, 2:4].numel()]),
    ]
    for use in uses:
        ((_, unread),) = unread_tensors(tmp_path / "w", bool, True)
        assert torch.equal(use(unread), use(values.clone()))


@pytest.mark.parametrize("is_tied", [False, True])
def test_updates_follow_a_root_through_sleeps_and_failures(tiny, tmp_path, is_tied):
    weights = load_file(tiny / "model.safetensors")
    options = {"hf_overrides": {"tie_word_embeddings": is_tied}}
    if is_tied:
        del weights["lm_head.weight"]
    config = configure(variant(tiny, tmp_path / "0", weights), "asynctensor", **options)
    config.model_config.enable_sleep_mode = True
    model = load(config)

    def assert_serves(version):
        assert_same_parameters(model, load(configure(tmp_path / str(version), "auto", **options)))

    def publish(tree):
        if is_tied:  # as a state_dict has it
            tree = tree | {"lm_head.weight": weights["model.embed_tokens.weight"]}
        return publisher.publish(tree).result().result()

    with at.Publisher(tmp_path / "root", keep=9) as publisher, following(tmp_path / "root", config, model) as update:
        for names in [list(weights), ["model.layers.1.self_attn.k_proj.weight"], ["model.embed_tokens.weight"]]:
            for name in names:
                weights[name].view(-1)[::7] += 1
            version = publish(weights)
            variant(tiny, tmp_path / str(version), weights)
            discard_weights(model)
            update(version=version)
            assert_serves(version)
        with pytest.raises(TimeoutError):
            update(timeout=0.1)
        assert_serves(3)

        query = "model.layers.0.self_attn.q_proj.weight"
        publish({query: weights[query], "unknown": torch.ones(1)} | weights)  # it fails with a fused layer half filled
        with pytest.raises(ValueError, match="unknown"):
            update()
        update(version=2, exact=True)
        assert_serves(2)
        version = publish({name: tensor for name, tensor in weights.items() if "down_proj" not in name})
    with following(tmp_path / "root", config, model) as update, pytest.raises(at.MismatchError, match="may sleep"):
        update(version=version)


def test_a_part_of_the_weights_must_have_whole_layers(tiny, tmp_path):
    weights = load_file(tiny / "model.safetensors")
    config = configure(tiny, "asynctensor")
    model = load(config)

    def update_with(part):
        with at.Publisher(tmp_path / part) as publisher, following(tmp_path / part, config, model) as update:
            publisher.publish({name: weights[name] for name in weights if part in name}).result().result()
            update()

    update_with("self_attn")
    assert_same_parameters(model, load(configure(tiny, "auto")))
    with pytest.raises(at.MismatchError, match="fused layer"):
        update_with("q_proj")


class Plain(torch.nn.Module):
    """A model without vLLM's layers, which any release can reload."""

    def __init__(self):
        super().__init__()
        self.frozen, self.trained = (torch.nn.Linear(200, 100, bias=False).requires_grad_(False) for _ in range(2))

    def load_weights(self, weights):
        from vllm.model_executor.models.utils import AutoWeightsLoader

        return AutoWeightsLoader(self).load_weights(weights)


@pytest.fixture(params=["layerwise", "direct"])
def plain(request, tmp_path, monkeypatch, one_rank):
    """A model, and a function that updates it from `tmp_path`."""
    from vllm.model_executor.model_loader import reload

    model = Plain()
    reload.record_metadata_for_reloading(model)
    if request.param == "direct":
        direct = pytest.importorskip("vllm.model_executor.model_loader.reload.direct")
        if hasattr(direct, "track_loaded_params"):  # 0.34 does not check that an update is complete
            direct.track_loaded_params(model)
        model.load_weights(Plain().state_dict().items())
        direct.record_checkpoint_layout(model)
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    config = mock.MagicMock(speculative_config=None)
    config.model_config.configure_mock(
        quantization=None, enable_sleep_mode=False, word_embeddings_untied_by_checkpoint=False
    )
    with following(tmp_path, config, model) as update:
        yield model, update


def publish_plain(root, steps):
    """Gives the weights of each step."""
    published = []
    with at.Publisher(root) as publisher:
        for step in steps:
            weights = {"frozen.weight": torch.ones(100, 200), "trained.weight": torch.eye(100, 200) * step}
            publisher.publish(weights).result().result()
            published.append(weights)
    return published


def assert_holds(model, weights):
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_pins_and_rollbacks_after_a_sleep(plain, tmp_path):
    model, update = plain
    published = publish_plain(tmp_path, [1, 2, 3])
    for wanted, version in [
        ({"version": 2, "exact": True}, 2),
        ({}, 3),
        ({"version": 2}, 3),
        ({"version": 1, "exact": True}, 1),
        ({"version": 1, "exact": True}, 1),
        ({"version": 3}, 3),
    ]:
        discard_weights(model)
        update(**wanted)
        assert_holds(model, published[version - 1])


def test_a_failure_before_the_weights_are_in_hand_leaves_the_model(plain, tmp_path):
    model, update = plain
    first, *_ = publish_plain(tmp_path, [1, 2, 3])
    next(tmp_path.glob("delta-00000002-*")).unlink()
    update(version=1, exact=True)
    for wanted, error in [
        ({"version": 3, "exact": True}, at.FormatError),
        ({"version": 9, "exact": True, "timeout": 0.1}, TimeoutError),
        ({"exact": True}, ValueError),
        ({"version": "3"}, ValueError),
        ({}, at.FormatError),
    ]:
        with pytest.raises(error):
            update(**wanted)
        assert_holds(model, first)
    (mended,) = publish_plain(tmp_path, [4])
    update(version=4, exact=True)
    assert_holds(model, mended)


@pytest.mark.parametrize("plain", ["layerwise"], indirect=True)  # a direct reload takes no part of the weights
def test_a_version_with_fewer_tensors_is_not_mixed_with_another(plain, tmp_path):
    model, update = plain
    part = {"trained.weight": torch.ones(100, 200)}
    whole = {name: torch.zeros(100, 200) for name in model.state_dict()}
    with at.Publisher(tmp_path, keep=3) as publisher:
        for weights in (part, whole | {"unknown": torch.ones(1)}, whole):
            publisher.publish(weights).result().result()
    frozen = model.frozen.weight.clone()
    update(version=1, exact=True)
    assert_holds(model, {"frozen.weight": frozen, **part})
    with pytest.raises(ValueError, match="unknown"):
        update(version=2, exact=True)
    with pytest.raises(at.MismatchError, match=r"nothing for frozen\.weight.*last update failed"):
        update(version=1, exact=True)
    update(version=3)
    with pytest.raises(at.MismatchError, match=r"version 1 has nothing for frozen\.weight"):
        update(version=1, exact=True)
    assert_holds(model, whole)


def test_a_pin_follows_a_host_copy_that_could_not_be_made_anew(plain, tmp_path):
    model, update = plain
    (first,) = publish_plain(tmp_path, [1])
    update(version=1)
    with at.Publisher(tmp_path) as publisher:
        publisher.publish({name: tensor.half() for name, tensor in first.items()}).result().result()
    failing = mock.patch("asynctensor._publish.applying.Application._make_arrays", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError):
        update(version=2)
    discard_weights(model)
    update(version=1, exact=True)
    assert_holds(model, first)


def test_a_new_root_is_followed(plain, tmp_path):
    model, update = plain
    publish_plain(tmp_path, [1, 2])
    update(version=2)
    shutil.rmtree(tmp_path)
    (new,) = publish_plain(tmp_path, [7])
    with suppress(at.FormatError):  # unless the fetch in the background has met it
        update(version=1)
    update(version=1)
    assert_holds(model, new)


@pytest.mark.parametrize("wanted", [{}, {"version": 2, "exact": True}])
def test_a_version_that_was_downloaded_from_a_replaced_root_is_not_served(plain, tmp_path, wanted):
    model, update = plain
    publish_plain(tmp_path, [1, 2])
    fetches = []
    fetch = at.Subscriber.fetch

    def noted(*arguments):
        fetches.append(fetch(*arguments))
        return fetches[-1]

    with mock.patch.object(at.Subscriber, "fetch", noted):
        update(version=1, exact=True)
    assert fetches[-1].result(60).version == 2
    shutil.rmtree(tmp_path)
    _, new = publish_plain(tmp_path, [7, 8])
    update(**wanted, timeout=0)  # it need not wait for a version
    assert_holds(model, new)


def test_two_ranks_each_read_about_half_and_take_the_same_update(tiny, tmp_path):
    weights = {name: tensor + 1 for name, tensor in load_file(tiny / "model.safetensors").items()}
    with at.Publisher(tmp_path / "root") as publisher:
        publisher.publish(weights).result().result()
    arguments = [tmp_path / "rendezvous", tiny, tmp_path / "root", variant(tiny, tmp_path / "published", weights)]
    command = [sys.executable, "-m", "tests.vllm_plugin.engine"]
    ranks = [subprocess.Popen([*command, rank, *arguments], cwd=ROOT, stdout=subprocess.PIPE) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=280)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert all(int(output.split()[-1]) < 0.51 * (tiny / "model.safetensors").stat().st_size for output in outputs)
