#!/usr/bin/env bash
# One average on this node, with a rank for each GPU (one rank if there is none).
#
#   launch/local.sh [distavg arguments]
#
# DISTAVG_PYTHON names the interpreter, and DISTAVG_RANKS overrides the number of ranks.
set -euo pipefail

python=${DISTAVG_PYTHON:-python3}
ranks=${DISTAVG_RANKS:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}

# torchrun takes $ for the start of a macro, and $$ for a plain $.
arguments=("${@//\$/\$\$}")

# What --standalone does, but on loopback: port 0 is any free one.
exec "$python" -m torch.distributed.run --nproc-per-node="$ranks" \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -m distavg "${arguments[@]}"
