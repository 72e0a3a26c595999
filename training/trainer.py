"""The training loop.

A step's batch depends only on its index, and so does its learning rate unless the run has a time budget. A resumed
run therefore repeats an uninterrupted one exactly.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from radioformer_fast.kernels import backends
from radioformer_fast.models.serialization import set_attention_backend
from radioformer_fast.utils.cuda_graphs import CudaGraphCache

from . import distributed
from .checkpoint import TrainingProgress, get_trainable_parameters, load_checkpoint, save_checkpoint
from .config import JsonObject, TrainConfig
from .data.batches import MAX_FULL_BATCH_K, SEED_STRIDE, Batch, BatchSource, sample_point_count
from .initialization import load_initial_weights
from .losses import LossModule
from .optimizers import METHOD_SPECS
from .train_spec import CompileBackend, build_train_spec


class Trainer:
    """Under `torchrun`, each process trains on its shard of the same batch, so the process count changes no result.

    backend: runs the model's attention.
    use_cuda_graphs: whether a step is replayed as a CUDA graph where that is possible.
    """

    def __init__(
        self, config: TrainConfig, device: torch.device, backend: str = "auto", *, use_cuda_graphs: bool = True
    ) -> None:
        world_size = distributed.get_world_size()
        if config.cities % world_size:
            raise ValueError(f"cities must be a multiple of the process count, {world_size}, not {config.cities}")
        self.config = config
        self.device = device
        self.spec = build_train_spec(config)
        self.method = METHOD_SPECS[config.method]
        self.batch_config = self.spec.build_batch_config()
        self.uses_bf16 = backends.has_bf16(device) if config.precision == "auto" else config.precision == "bf16"
        self.progress = TrainingProgress()
        self.data_identity: list[int] | None = None  # `DataSource.identity`, which the checkpoint stores
        self.use_cuda_graphs = use_cuda_graphs
        self.graphs = CudaGraphCache(device)
        # A CUDA graph reads these two, so each step writes them in place.
        self.learning_rate = torch.zeros((), device=device)
        self.seed = torch.zeros((), dtype=torch.int64, device=device)
        self._has_dynamic_compilation = False
        self._loading_seconds = 0.0
        self._step_seconds = 0.0

        self.loss_module, self.initial_metadata = self._build_loss_module()
        self.loss_module.to(device).train()
        self.model = self.loss_module.model
        set_attention_backend(self.model, backends.select_training_backend(backend, device))
        self.parameters = get_trainable_parameters(self.loss_module)
        self._parallel_loss: nn.Module = self.loss_module
        if world_size > 1:
            self._parallel_loss = DistributedDataParallel(
                self.loss_module, find_unused_parameters=self.spec.may_have_unused_parameters
            )
        boundary_names = self.spec.get_boundary_parameter_names(self.loss_module)
        dtype = torch.bfloat16 if self.uses_bf16 else torch.float32
        self.optimizers = self.method.build_optimizers(self.parameters, boundary_names, self.learning_rate, dtype)

    @torch.no_grad()
    def _build_loss_module(self) -> tuple[LossModule, JsonObject]:
        """Returns the loss with its initialized model, on the CPU, and the metadata of `config.start`, if any."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            model = self.spec.build_model()
            metadata = {}
            if self.config.start:
                metadata = load_initial_weights(model, self.config)
            else:
                self.spec.initialize_weights(model)
            for module in self.spec.get_frozen_modules(model):
                module.requires_grad_(False)
            return self.spec.build_loss(model, self.learning_rate), metadata

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def completed_fraction(self) -> float:
        return self.config.get_completed_fraction(self.progress.step, self.progress.elapsed_seconds)

    def compile(self, backend: CompileBackend = "inductor") -> None:
        """Compiles the loss with `torch.compile` on its first call."""
        self.spec.compile_loss(self.loss_module, backend)
        self._has_dynamic_compilation = self.spec.compiles_with_dynamic_k and self.batch_config.has_variable_k

    def run(self, source: BatchSource) -> Iterator[Tensor]:
        """Trains until `config.steps` or `config.minutes` is reached. Yields each step's `METRIC_NAMES` values."""
        progress = self.progress
        run_start_time = time.perf_counter() - progress.elapsed_seconds
        while self.completed_fraction < 1:
            step_start_time = time.perf_counter()
            cpu_start_time = time.process_time()
            seed = self.config.seed * SEED_STRIDE + progress.step
            k = self.config.points or sample_point_count(seed)
            learning_rate = self.method.get_learning_rate(self.config, progress.step, self.completed_fraction)
            metrics = self.train_step(source, k, seed, learning_rate)
            progress.step += 1
            progress.cpu_seconds += (time.process_time() - cpu_start_time) * distributed.get_world_size()
            self._step_seconds += time.perf_counter() - step_start_time
            progress.elapsed_seconds = time.perf_counter() - run_start_time
            if self.config.minutes:  # all processes must follow one clock
                progress.elapsed_seconds = distributed.all_reduce_scalar_mean(progress.elapsed_seconds, self.device)
            yield metrics

    def train_step(self, source: BatchSource, k: int, seed: int, learning_rate: float) -> Tensor:
        """Trains on the batch of `seed` with `k` readings for each map, as a CUDA graph where that is possible."""
        self.seed.fill_(seed)
        self.learning_rate.fill_(learning_rate)
        if self.spec.uses_global_rng:
            with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
                torch.manual_seed(seed * distributed.get_world_size() + distributed.get_rank())
                return self.update_parameters(source, k)
        if self.use_cuda_graphs and source.capturable and distributed.get_world_size() == 1:
            return self.graphs.run(k, lambda: self.update_parameters(source, k))
        return self.update_parameters(source, k)

    def update_parameters(self, source: BatchSource, k: int) -> Tensor:
        """Samples a batch and takes one optimizer step. With a capturable `source` it never waits for the device."""
        batch = self._sample_local_batch(source, k)
        # A cached cast would outlive the CUDA graph that allocated it.
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16, cache_enabled=False)
        with autocast, self._select_compilation(batch, k):
            loss, metrics = self._parallel_loss(batch)
        loss.backward()
        if self.method.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.method.max_gradient_norm, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return metrics

    def _sample_local_batch(self, source: BatchSource, k: int) -> tuple[Tensor, ...]:
        """Returns this process's shard of the batch of `self.seed`."""
        start_time = time.perf_counter()
        batch = source.sample_batch(self.batch_config, k, self.seed)
        shards = [tensor.chunk(distributed.get_world_size())[distributed.get_rank()] for tensor in batch]
        self._loading_seconds += time.perf_counter() - start_time
        return type(batch)(*shards)

    def _select_compilation(self, batch: tuple[Tensor, ...], k: int) -> AbstractContextManager[None]:
        """One compilation with symbolic sizes serves a mix of K. The rare K that would recompile runs eagerly."""
        if not (self._has_dynamic_compilation and isinstance(batch, Batch)):
            return nullcontext()
        if not 1 < k <= MAX_FULL_BATCH_K:
            return torch.compiler.set_stance("force_eager")
        torch._dynamo.maybe_mark_dynamic(batch.readings, [1, 2])  # the set count and K
        torch._dynamo.maybe_mark_dynamic(batch.transmitters, 1)
        return nullcontext()

    def get_timing_metrics(self) -> dict[str, float]:
        """Returns columns of curve.csv. `loading_share` is the fraction of the step time spent on sampling batches."""
        progress = self.progress
        metrics = {"step": progress.step, "cpu_seconds": progress.cpu_seconds, "seconds": progress.elapsed_seconds}
        if self._step_seconds:
            metrics["loading_share"] = self._loading_seconds / self._step_seconds
        return metrics

    def save(self, path: Path) -> None:
        save_checkpoint(path, self.loss_module, self.optimizers, self.config, self.data_identity, self.progress)

    def resume(self, path: Path) -> None:
        self.spec.restore_format_1_parameters(self.model)  # a later format overwrites them
        self.progress = load_checkpoint(path, self.loss_module, self.optimizers, self.config, self.data_identity)
