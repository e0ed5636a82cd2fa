"""A megatron-core GPT in bfloat16, saved as Megatron-LM's training loop saves it.

`layout` is Megatron's --ckpt-format. The ranks are tensor parallel, unless `optimizer_sharding` names a
format of DistributedOptimizer: then they are data parallel. Importing this module patches torch for good.
"""

import argparse
import contextlib
import functools

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from trainers import STEPS, assert_state_was_restored, record, seed, stop_learning, tokens

TRACKER = "latest_checkpointed_iteration.txt"


def on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def type_on_cuda(tensor, *arguments, real=torch.Tensor.type):
    return real(tensor, *arguments) if arguments else real(tensor).replace("torch.", "torch.cuda.")


torch.tensor, torch.zeros, torch.ones = map(on_cpu, (torch.tensor, torch.zeros, torch.ones))
torch.Tensor.type = type_on_cuda
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda: None
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


def start(resuming, optimizer_sharding):
    is_distributed = optimizer_sharding is not None
    tensor_ranks = 1 if is_distributed else dist.get_world_size()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_ranks)
    seed(resuming)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=7,
        ffn_hidden_size=18,
        num_attention_heads=6,
        kv_channels=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor_ranks,
        use_cpu_initialization=True,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), 24, 5, share_embeddings_and_output_weights=True)
    parallelism = DistributedDataParallelConfig(use_distributed_optimizer=is_distributed)
    model = DistributedDataParallel(config, parallelism, gpt.bfloat16())
    settings = OptimizerConfig(
        lr=0.05,
        bf16=True,
        params_dtype=torch.bfloat16,
        clip_grad=0.0,
        use_distributed_optimizer=is_distributed,
    )
    return model, get_megatron_optimizer(settings, [model])


def train_step(model, optimizer):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    batch, future = tokens(), torch.ones(1, 1, 5, 5, dtype=torch.bool).triu(1)
    model(batch, torch.arange(5).expand(2, 5), future, labels=batch).mean().backward()
    model.finish_grad_sync()
    assert optimizer.step()[0]


def master_of(parameter, optimizer):
    if not optimizer.config.use_distributed_optimizer:
        return parameter.main_param.detach()
    master = torch.zeros(parameter.numel())
    if parameter in optimizer.model_param_gbuf_map:
        owned = optimizer._get_model_param_range_map(parameter)["param"]
        master[owned.start : owned.end] = parameter.main_param.detach()
    dist.all_reduce(master)
    return master.view(parameter.shape)


def whole_weights(model, optimizer):
    """Under torch_dist's names, so with the layers stacked."""
    weights = {}
    for shard in model.module.sharded_state_dict().values():
        if isinstance(shard, dist_checkpointing.ShardedTensor):
            master = master_of(shard.data, optimizer.chained_optimizers[0])
            assert torch.equal(master.bfloat16(), shard.data), shard.key
            whole = weights.setdefault(shard.key, torch.zeros(shard.global_shape))
            if dist_checkpointing.mapping.is_main_replica(shard.replica_id):
                whole[shard.global_slice()] = master
    for whole in weights.values():
        dist.all_reduce(whole)
    return weights


def sharded_state(model, optimizer, metadata, is_loading):
    state = {"model": model.module.sharded_state_dict()}
    return state | {
        "optimizer": optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    }


def rank_file(folder):
    return folder / f"mp_rank_{dist.get_rank():02}" / "model_optim_rng.pt"


def write(run, truth, layout, optimizer_sharding=None):
    model, optimizer = start(False, optimizer_sharding)
    metadata = {"distrib_optim_sharding_type": optimizer_sharding} if optimizer_sharding else {}
    for step in range(1, STEPS[-1] + 1):
        train_step(model, optimizer)
        if step not in STEPS:
            continue
        folder = run / f"iter_{step:07}"
        common = {
            "args": argparse.Namespace(ckpt_format=layout),
            "checkpoint_version": 3.0,
            "iteration": step,
        }
        if layout == "torch_dist":
            folder.mkdir(parents=True, exist_ok=True)
            state = common | sharded_state(model, optimizer, metadata, is_loading=False)
            dist_checkpointing.save(state, str(folder), content_metadata=metadata)
        else:
            rank_file(folder).parent.mkdir(parents=True)
            state = {
                "model": model.module.state_dict_for_save_checkpoint(),
                "optimizer": optimizer.state_dict(),
            }
            torch.save(common | state, rank_file(folder))
        if dist.get_rank() == 0:
            (run / TRACKER).write_text(str(step))
        record(whole_weights(model, optimizer), truth / f"{step}.safetensors")


def resume(run, result, layout, optimizer_sharding=None):
    model, optimizer = start(True, optimizer_sharding)
    if optimizer_sharding:
        train_step(model, optimizer)  # On torch's Adam, DistributedOptimizer cannot load before it has state.
    folder = run / f"iter_{int((run / TRACKER).read_text()):07}"
    if layout == "torch_dist":
        metadata = dist_checkpointing.load_content_metadata(str(folder))
        state = dist_checkpointing.load(
            sharded_state(model, optimizer, metadata, is_loading=True), str(folder)
        )
    else:
        state = torch.load(rank_file(folder), weights_only=False)
    assert state["iteration"] == STEPS[-1]
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    stop_learning(optimizer)
    train_step(model, optimizer)
    assert_state_was_restored(optimizer.chained_optimizers[0].optimizer)
    record(whole_weights(model, optimizer), result)
