"""Five ways to do the same steps. Each returns milliseconds a step, and its mean loss."""

import contextlib
import io
import logging
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from itertools import chain, cycle, islice, repeat

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from instep import fit, load_config
from instep.loading.images import ShiftAndFlip, to_float

from .own_data import as_pair
from .work import LR, OWN_DATASETS, WEIGHT_DECAY, Clock, Ticking, Work, fashion, fashion_root

Result = tuple[float, float]


def overrides_for(work: Work, steps: int) -> list[str]:
    model = {"mlp": ["model=mlp"], "cnn": ["model=cnn", "model.dropout=0"]}
    if work.source == "synthetic":
        made = f"{{_target_:{__package__}.work.synthetic,shape:{list(work.shape)}"
        train, val = f"{made},batch_size:{work.batch_size}}}", f"{made},batch_size:1}}"
        data = ["data=dataset", f"++data.train={train}", f"++data.val={val}"]
    elif work.source == "fashion":
        data = ["data=fashion_mnist", f"data.root={fashion_root()}", f"data.augment={work.augment}"]
    elif work.source in OWN_DATASETS:
        data = ["data=dataset", "data.val_fraction=0", "data.test_fraction=0"]
        data += [f"++data.train={{_target_:{__package__}.work.own_dataset,name:{work.source}}}"]
        data += [f"data.collate={{_target_:{__package__}.own_data.as_pair,_partial_:true}}"]
        data += [f"+model.input_shape={list(work.shape)}", "+model.num_classes=10"]
    else:
        data = ["data=image_folder", f"data.root={work.source}", f"data.size={work.shape[1]}"]
    return [
        *model.get(work.model, ["model=resnet18", f"model.name={work.model}"]),
        *data,
        f"data.num_workers={work.workers or 0}",
        *(f"data.batch_size={work.batch_size}", f"optimizer.lr={LR}", "schedule=constant"),
        *(f"optimizer.weight_decay={WEIGHT_DECAY}", "logger.mode=offline"),
        *(f"trainer.device={work.device}", f"trainer.max_steps={steps}"),
    ]


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    """A folder for a contender's files, and nowhere for what it prints."""
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet[0], quiet[1]:
        yield folder


def ours(work: Work, *extra: str, validate: bool = False) -> Result:
    """With W&B, metrics.jsonl, and the checks for signals and NaN all on."""
    clock = Ticking.clock = Clock(work)
    with _scratch() as folder:
        # With `validate`, one validation and one save fall into the timed steps.
        every = clock.total - 2 if validate else clock.total
        ranks = [] if dist.is_initialized() else ["trainer.gpus=1"]
        settings = [f"run_dir={folder}", f"trainer.val_every={every}", *ranks]
        settings += ["trainer.cuda_graph=auto", *extra]
        config = load_config([*overrides_for(work, clock.total), *settings])
        config.schedule._target_ = f"{Ticking.__module__}.Ticking"
        history = fit(config).history if not dist.is_initialized() else _shared_history(config)
    spans = [
        line["step"] - before["step"]
        for before, line in zip([{"step": 0}, *history], history, strict=False)
    ]
    return clock.milliseconds_per_step(), statistics.fmean(
        [x["train/loss"] for x in history], spans
    )


def _shared_history(config: object) -> list[dict]:
    history = fit(config).history
    dist.barrier()  # rank 0 is about to delete the folder
    return history


def whole_batches(work: Work) -> Iterator[tuple[Tensor, Tensor]]:
    """Shuffled batches from one tensor on the device; under DDP, this rank's part of each."""
    images, labels = work.tensors()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    while True:
        order = torch.randperm(len(labels), device=work.device)
        for indices in order.split(work.batch_size)[: len(labels) // work.batch_size]:
            own = indices.chunk(ranks)[rank] if ranks > 1 else indices
            yield images.index_select(0, own), labels.index_select(0, own)


def augmented_batches(work: Work) -> Iterator[tuple[Tensor, Tensor]]:
    """As fast hand-written loops do it: each epoch is shuffled and augmented at once."""
    images, labels = (tensor.to(work.device) for tensor in fashion())
    while True:
        order = torch.randperm(len(labels), device=work.device)
        order = order[: len(order) - len(order) % work.batch_size]
        epoch = to_float(ShiftAndFlip(2)(images[order])), labels[order]
        yield from zip(*(tensor.split(work.batch_size) for tensor in epoch), strict=True)


def batches_for(work: Work) -> Iterator:
    if work.workers is None:
        return augmented_batches(work) if work.augment else whole_batches(work)
    loader = DataLoader(
        work.samples(),
        work.batch_size,
        shuffle=True,
        drop_last=True,
        collate_fn=as_pair,
        num_workers=work.workers,
        persistent_workers=work.workers > 0,
        pin_memory=work.device == "cuda",
    )
    return chain.from_iterable(repeat(loader))


def _optimizer(model: nn.Module, capturable: bool = False) -> torch.optim.Optimizer:
    options = {"weight_decay": WEIGHT_DECAY, "fused": True, "capturable": capturable}
    return torch.optim.AdamW(model.parameters(), LR, **options)


def _autocast(work: Work) -> contextlib.AbstractContextManager:
    if work.device == "cpu":
        return contextlib.nullcontext()
    torch.backends.cudnn.benchmark = True
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


def _result(clock: Clock, losses: list[Tensor]) -> Result:
    return clock.milliseconds_per_step(), torch.stack(losses).mean().item()


def bare(work: Work) -> Result:
    model, clock, losses = work.build_model(), Clock(work), []
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, autocast = _optimizer(model), _autocast(work)
    for step, (images, labels) in enumerate(islice(batches_for(work), clock.total)):
        clock.tick(step)
        with autocast:
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return _result(clock, losses)


def captured(work: Work, compiled: bool = False) -> Result:
    """The limit: one graph, with nothing around it but the copy of its batch."""
    model, clock, losses = work.build_model(), Clock(work), []
    optimizer, autocast = _optimizer(model, capturable=True), _autocast(work)
    batches = batches_for(work)
    if not work.augment:  # these are ready before the clock starts
        batches = cycle(list(islice(batches, min(clock.total, 200))))
    images, labels = (tensor.clone() for tensor in next(batches))

    def plain_loss() -> Tensor:
        return F.cross_entropy(model(images), labels)

    compute_loss = torch.compile(plain_loss) if compiled else plain_loss

    def step() -> Tensor:
        optimizer.zero_grad()
        with autocast:
            loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for number in range(clock.total):
            clock.tick(number)
            for static, fresh in zip((images, labels), next(batches), strict=True):
                static.copy_(fresh)
            if number == 3:
                with torch.cuda.graph(graph, stream=stream):
                    loss = step()
            if number >= 3:
                graph.replay()
            losses.append(step() if number < 3 else loss.clone())
        return _result(clock, losses)


def accelerate(work: Work) -> Result:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # or it keeps the last work's device
    cpu = work.device == "cpu"
    accelerator = Accelerator(cpu=cpu, mixed_precision="no" if cpu else "bf16")
    model, clock, losses = work.build_model(), Clock(work), []
    model, optimizer = accelerator.prepare(model, _optimizer(model))
    for step, (images, labels) in enumerate(islice(whole_batches(work), clock.total)):
        clock.tick(step)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return _result(clock, losses)


def lightning(work: Work, logs: bool = False) -> Result:
    """Unless it `logs`, its logger and its bar are off."""
    import lightning as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    clock, losses = Clock(work), []

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.build_model()

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            clock.tick(len(losses))
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            losses.append(loss.detach())
            if logs:
                self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(self.model)

    with warnings.catch_warnings(action="ignore"), _scratch() as folder:
        trainer = pl.Trainer(
            accelerator=work.device,
            devices=1,
            precision="32-true" if work.device == "cpu" else "bf16-mixed",
            benchmark=True,
            max_steps=clock.total,
            logger=logs and pl.pytorch.loggers.CSVLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=logs,
            enable_model_summary=False,
        )
        trainer.fit(Module(), batches_for(work))
    return _result(clock, losses)
