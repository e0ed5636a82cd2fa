#!/usr/bin/env bash
# One average across the nodes of an allocation, with a rank for each GPU (one a node if there is none).
#
#   sbatch --nodes=2 [--gpus-per-node=8] slurm/average.sbatch [distavg arguments]
#
# DISTAVG_PYTHON names the interpreter, and DISTAVG_RANKS overrides the number of ranks a node.
#
#SBATCH --job-name=distavg
#SBATCH --ntasks-per-node=1
#SBATCH --mincpus=4
#SBATCH --open-mode=append
set -euo pipefail

# sbatch runs a copy of this file, so it cannot call the scripts in launch/.
export DISTAVG_PYTHON=${DISTAVG_PYTHON:-python3}
export SLURM_EXPORT_ENV=ALL # Or srun would inherit sbatch's --export, and the nodes would get no environment.
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Each node counts its own GPUs and knows its own index, so those are expanded there.
# shellcheck disable=SC2016
on_each_node='
    ranks=${DISTAVG_RANKS:-$("$DISTAVG_PYTHON" -c "import torch; print(torch.cuda.device_count() or 1)")}
    exec "$DISTAVG_PYTHON" -m torch.distributed.run --node-rank="$SLURM_NODEID" --nproc-per-node="$ranks" "$@"'

# torchrun takes $ for the start of a macro, and $$ for a plain $.
arguments=("${@//\$/\$\$}")

exec srun --kill-on-bad-exit=1 --ntasks-per-node=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c "$on_each_node" distavg --nnodes="$SLURM_JOB_NUM_NODES" \
    --master-addr="${hosts%%$'\n'*}" --master-port=$((20000 + SLURM_JOB_ID % 10000)) -m distavg "${arguments[@]}"
