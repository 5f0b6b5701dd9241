"""The Hugging Face Trainer's stall for a checkpoint, and `save(format="torch")` beside `torch.save`.

    python -m benchmarks.trainer [stall] [torch_format] [--folder DIR]

`stall` downloads distilbert/distilgpt2. With BENCHMARK_SMALL=1 both parts only check their results, on small data.
"""

import os
import shutil
import time
from types import SimpleNamespace

import torch

import asynctensor as at
from benchmarks.measure import MIB, Report, fsync, in_turns, run_parts, settle_memory, summary

SMALL = bool(os.environ.get("BENCHMARK_SMALL"))
report = Report(small=SMALL)


def stock_logger(uploads):
    """MLflow's callback, with a client that only lists each folder in `uploads`."""
    from transformers.integrations import MLflowCallback

    def log_model(name, artifacts, **_):
        uploads[name] = sorted(os.listdir(artifacts["model_path"]))

    logger = object.__new__(MLflowCallback)  # its constructor needs the package
    logger._initialized = logger._log_artifacts = True
    logger._auto_end_run = False
    logger._ml_flow = SimpleNamespace(pyfunc=SimpleNamespace(log_model=log_model, PythonModel=object))
    logger.on_log = lambda *_, **__: None
    return logger


def stalls_of(kind, folder, logger):
    """The seconds between the end of each step and the start of the next, when a checkpoint is made in between."""
    import transformers

    transformers.set_seed(0)
    if SMALL:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    stalls, steps = [], 3 if SMALL else 6

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step < steps  # the last would have no next step
            if earlier := state.global_step - 1:
                # Real checkpoints are minutes apart, so neither contender's last one is still on its way to the disk.
                while (
                    not (folder / f"checkpoint-{earlier}").exists() or (folder / f"checkpoint-{earlier - 1}").exists()
                ):
                    time.sleep(0.05)
                fsync(folder / f"checkpoint-{earlier}")
            settle_memory(0 if SMALL else 1024 * MIB)
            self.began = self.now(args)

        def on_step_begin(self, args, state, control, **_):
            if state.global_step:
                stalls.append(self.now(args) - self.began)

        def now(self, args):
            if args.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            return time.perf_counter()

    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, per_device_train_batch_size=1, save_total_limit=1, disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (steps, 8))]
    kind(model, arguments, train_dataset=data, callbacks=[Clock(), logger]).train()
    last = folder / f"checkpoint-{steps - 1}"
    saved = at.load(last / "model.safetensors", framework="torch").result(), torch.load(last / "optimizer.pt")["state"]
    shutil.rmtree(folder)
    return stalls, saved


def stall(folder):
    """Both have a logger that looks at each checkpoint. The stock Trainer does not sync its files, and ours does."""
    import transformers

    from asynctensor.integrations.transformers import Trainer

    transformers.logging.disable_progress_bar()
    medians, results, uploads = [], [], []
    for name, kind in {"transformers": transformers.Trainer, "asynctensor": Trainer}.items():
        uploads.append({})
        seconds, saved = stalls_of(kind, folder / name, stock_logger(uploads[-1]))
        report.row(name, f"{summary(seconds)}; the first {seconds[0] * 1e3:.0f} ms")
        medians.append(summary(seconds).median)
        results.append(saved)
    assert uploads[0] and uploads[0] == uploads[1], uploads
    if not torch.cuda.is_available():  # where training repeats exactly
        torch.testing.assert_close(*results, rtol=0, atol=0)
    report.target("the Trainer's stall, of the stock one's", medians[1] / medians[0], at_most=0.2)


def torch_format(folder):
    nbytes = 8 * MIB if SMALL else 1024 * MIB
    state = {f"layer{index}.weight": torch.rand(nbytes // 4 // 128) for index in range(128)}
    path = folder / "state.pt"
    contenders = {
        "torch.save and fsync": lambda: (torch.save(state, path), fsync(path)),
        "asynctensor": lambda: at.save(state, path, format="torch").result(),
    }

    def check(name, _):
        back = torch.load(path, mmap=True)
        assert back.keys() == state.keys()
        assert all(torch.equal(back[key], state[key]) for key in list(state)[:: 1 if SMALL else 16])

    timings = in_turns(contenders, 5, lambda _: path.unlink(missing_ok=True), check, prime_bytes=nbytes, budget=45)
    for name, timing in timings.items():
        report.row(name, timing.rate(nbytes))
    speed_up = timings["torch.save and fsync"].median / timings["asynctensor"].median
    report.target('a durable save with format="torch", against torch.save', speed_up, at_least=1.5, unit=" x")


if __name__ == "__main__":
    run_parts(stall, torch_format)
