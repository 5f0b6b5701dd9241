"""examples/serve.py and its client, with a tiny model made here."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest
import safetensors.numpy

import asynctensor as at
from benchmarks.serving import example_server, swap_under_load, write_two_versions
from tests.support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "short", "sentence", "and", "one", "more"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def model(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).eval()
    model.save_pretrained(folder / "model")
    transformers.BertTokenizer(vocab={word: row for row, word in enumerate(WORDS)}).save_pretrained(folder / "model")
    return model


@pytest.fixture(scope="module")
def versions(folder, model):
    return write_two_versions(folder / "model", folder)


@pytest.fixture(scope="module")
def client(folder, versions):
    with (
        example_server(folder / "model", folder) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        yield client


def embed(client):
    return safetensors.numpy.load(client.post("/embed", json={"texts": ["a short sentence"]}).content)["embeddings"]


def post_tokens(client, ids):
    body = safetensors.numpy.save({"input_ids": ids, "attention_mask": np.ones_like(ids)})
    return client.post("/embed-tokens", content=body)


def test_it_answers_as_the_model_does(client, model):
    client.post("/weights", json={"name": "a.safetensors"}).raise_for_status()
    ids = np.array([[2, 5, 6, 7, 3]])
    with torch.inference_mode():
        expected = torch.nn.functional.normalize(model(torch.from_numpy(ids)).last_hidden_state.mean(1)).numpy()
    np.testing.assert_allclose(embed(client), expected, atol=1e-5)
    np.testing.assert_allclose(at.load(post_tokens(client, ids).content).result()["embeddings"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("ids", "status"), [([[99]], 400), ([1, 2], 400), ([[0.5]], 400), (np.zeros((1000, 1000), "int64"), 413)]
)
def test_bad_tokens_are_refused(client, ids, status):
    assert post_tokens(client, np.array(ids)).status_code == status


def test_concurrent_requests_share_a_batch_and_each_gets_its_own_answer(client):
    requests = [np.random.default_rng(seed).integers(0, len(WORDS), (1 + seed % 2, 3 + seed)) for seed in range(16)]
    alone = [at.loads(post_tokens(client, ids).content) for ids in requests]
    assert [reply["batch_size"] for reply in alone] == list(map(len, requests))
    with ThreadPoolExecutor(len(requests)) as pool:
        for _ in range(100):
            together = [at.loads(each.content) for each in pool.map(partial(post_tokens, client), requests)]
            for reply, expected in zip(together, alone, strict=True):
                np.testing.assert_allclose(reply["embeddings"], expected["embeddings"], atol=1e-5)
            if max(reply["batch_size"] for reply in together) > 2:
                return
    pytest.fail("no two requests shared a batch")


def test_swaps_under_load_fail_no_request_and_mix_no_weights(client, versions):
    run = asyncio.run(swap_under_load(client.base_url.port, versions, seconds=2))
    assert (run.failures, run.mixed) == ([], 0)
    assert sum(run.replies.values()) >= 32


def test_weights_that_do_not_verify_are_not_served(client, folder, versions):
    damaged = bytearray((folder / versions[1]).read_bytes())
    damaged[-100] ^= 1
    (folder / "damaged").write_bytes(damaged)
    weights = at.load(folder / versions[1]).result()
    weights["pooler.dense.bias"][0] = np.nan
    at.save(weights, folder / "not-finite").result()
    del weights["pooler.dense.bias"]
    at.save(weights, folder / "incomplete").result()
    before = embed(client), client.get("/health").json()
    for name, status in {"damaged": 422, "not-finite": 422, "incomplete": 422, "../model": 422, "absent": 404}.items():
        assert client.post("/weights", json={"name": name}).status_code == status
    np.testing.assert_array_equal(embed(client), before[0])
    assert client.get("/health").json() == before[1]


def test_the_client(client):
    command = [sys.executable, ROOT / "examples/client.py", "--url", str(client.base_url), "--swap", "b.safetensors"]
    printed = subprocess.run([*command, "one", "more"], capture_output=True, text=True, timeout=60, check=True).stdout
    assert "(2, 32) float32 from the weights 'b.safetensors'" in printed
    assert "1.00  one" in printed
