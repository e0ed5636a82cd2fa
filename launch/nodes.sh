#!/usr/bin/env bash
# One average on several nodes, without a scheduler. Run it on each, with the same arguments but for INDEX.
#
#   launch/nodes.sh HOST:PORT NODES INDEX [distavg arguments]
#
# HOST is the node whose INDEX is 0. It writes the output. All nodes must see the inputs at the same paths.
# DISTAVG_PYTHON names the interpreter, and DISTAVG_RANKS overrides the number of ranks on this node.
set -euo pipefail

if [[ $# -lt 4 || $1 != *:* ]]; then
    echo "usage: $0 HOST:PORT NODES INDEX [distavg arguments]" >&2
    exit 2
fi
python=${DISTAVG_PYTHON:-python3}
ranks=${DISTAVG_RANKS:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}

# torchrun takes $ for the start of a macro, and $$ for a plain $.
arguments=("${@//\$/\$\$}")

exec "$python" -m torch.distributed.run --master-addr="${1%:*}" --master-port="${1##*:}" \
    --nnodes="$2" --node-rank="$3" --nproc-per-node="$ranks" -m distavg "${arguments[@]:3}"
