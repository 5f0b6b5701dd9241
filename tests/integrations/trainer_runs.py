"""A tiny language model for the Trainer's tests. As a script, it makes the runs that need processes of their own.

Those are forked from one process, since importing transformers takes far longer than any of them.
"""

import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import peft
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from asynctensor._background import StagedFolder
from asynctensor.integrations.transformers import Trainer
from benchmarks.ports import free_port

Stock = transformers.Trainer


def make_model(lora=False):
    transformers.set_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True)) if lora else model


def make_trainer(kind, folder, model=None, callbacks=None, optimizers=(None, None), data=None, **options):
    tokens = torch.randint(32, (20, 8), generator=torch.Generator().manual_seed(0))
    data = data or [{"input_ids": row, "labels": row} for row in tokens]
    defaults = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **defaults | options)
    return kind(
        model or make_model(),
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        callbacks=callbacks,
        optimizers=optimizers,
    )


def train(kind, folder, lora=False, resume=None, dies_in=None, **options):
    """`dies_in` is the checkpoint whose files are all written when the kill comes, but which has no name yet."""
    commit = StagedFolder.commit
    StagedFolder.commit = lambda self: (
        os.kill(os.getpid(), signal.SIGKILL) if self.final.name == dies_in else commit(self)
    )
    trainer = make_trainer(kind, folder, make_model(lora), **options)
    trainer.train(resume_from_checkpoint=resume)
    torch.save(trainer.model.state_dict(), folder / f"final-{trainer.args.process_index}.pt")


class Terminate(transformers.TrainerCallback):
    """Sends SIGTERM during step 3, and is killed as soon as the save that follows has returned."""

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step == 2:
            signal.getsignal(signal.SIGTERM).__self__.kill_wait = 0
            signal.raise_signal(signal.SIGTERM)
            for timer in threading.enumerate():
                if isinstance(timer, threading.Timer):
                    timer.join()

    def on_epoch_end(self, args, state, control, **_):
        os.kill(os.getpid(), signal.SIGKILL)


def forked(*args, ranks=1, code=0, **options):
    port = free_port()

    def run(rank):
        if ranks > 1:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        train(*args, **options, **{"ddp_backend": "gloo", "ddp_timeout": 100} if ranks > 1 else {})

    processes = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(ranks)]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    assert processes[0].exitcode == code, (args, options, processes[0].exitcode)


def main(root):
    for name, options in {"full": {}, "lora": {"lora": True}, "ddp": {"ranks": 2}}.items():
        forked(Stock, root / f"{name}-unbroken", **options)
        forked(Trainer, root / name, dies_in="checkpoint-4", code=-signal.SIGKILL, **options)
        (root / f"{name}-left.txt").write_text(" ".join(sorted(each.name for each in (root / name).glob("check*"))))
        forked(Stock, root / f"{name}-by-stock", resume=str(root / name / "checkpoint-2"), **options)
        best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True} if name == "ddp" else {}
        forked(Trainer, root / name, resume=True, **options, **best)
    forked(Trainer, root / "sigterm", enable_jit_checkpoint=True, callbacks=[Terminate()], code=-signal.SIGKILL)
    forked(Stock, root / "sigterm-by-stock", resume=str(root / "sigterm" / "checkpoint-3"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
