"""Servers that answer throughout: no reply mixes two versions."""

import asyncio
import re
import subprocess
import sys

import pytest

import asynctensor as at
from tests.publish.helpers import assert_weights, weights_at
from tests.support import ROOT


@pytest.mark.asyncio
async def test_each_reply_is_of_the_version_that_it_names(tmp_path, device, small_segments):
    subscriber, in_use, replied = at.Subscriber(tmp_path), asyncio.Lock(), asyncio.Condition()
    expected, seen = {step: weights_at(step) for step in range(1, 13)}, set()

    async def follow():
        async for update in subscriber:
            async with in_use:
                await update.apply(out, verify=False)

    async def request_until_the_last():
        while 12 not in seen:
            async with in_use:
                version, reply = subscriber.version, await at.tensor_copy(out, "cpu", framework="numpy")
            assert_weights(reply | {"step": version}, expected[version])
            async with replied:
                seen.add(version)
                replied.notify_all()

    async with asyncio.TaskGroup() as tasks, subscriber, at.Publisher(tmp_path, full_every=4, keep=1) as publisher:
        await publisher.publish(expected[1])
        out = await (await subscriber.fetch()).apply(place=device)
        for work in (follow, *[request_until_the_last] * 3):
            tasks.create_task(work())
        for step in range(2, 13):
            await publisher.publish(expected[step])
            async with replied:
                await replied.wait_for(lambda step=step: step % 3 or step in seen)
    assert seen >= {3, 6, 9, 12}


def test_the_example_with_a_tiny_model(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "fleet", "follows", "trainer"]
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=32, n_layer=1, n_head=2, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: row for row, word in enumerate(words)}).save_pretrained(tmp_path)
    command = [sys.executable, ROOT / "examples/fleet.py", "--model", tmp_path, "--steps", "30", "--rate", "1e-3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Both replicas reached version 30, and each version gave one answer." in done.stdout
    rollback = re.search(r"rolled back to version (\d+), while the other served version 30", done.stdout)
    assert int(rollback[1]) < 30
