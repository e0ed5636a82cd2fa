#!/usr/bin/env bash
# Submit averages as job arrays, and print the id of the last job submitted.
#
#   slurm/submit.sh [sbatch flags] --parts K [distavg arguments]   one average: K parts, and then a merge
#   slurm/submit.sh [sbatch flags] --jobs FILE                     an average for each line of arguments
#
# DISTAVG_PYTHON names the interpreter. SLURM's own SBATCH_* variables apply as usual.
set -euo pipefail

# The whole path, since a job may get another PATH. --mincpus gives way to --cpus-per-task and --cpus-per-gpu.
python=$(command -v "${DISTAVG_PYTHON:-python3}") || python=${DISTAVG_PYTHON:-python3}
[[ $python != */* || $python == /* ]] || python=$PWD/$python
flags=(--parsable --job-name=distavg --mincpus=4 --open-mode=append)

usage() {
    echo "usage: $0 [sbatch flags] (--parts K [distavg arguments] | --jobs FILE)" >&2
    exit 2
}

# Submit the commands on stdin. SLURM keeps its own copy, so nothing can change them afterwards.
submit() {
    local id
    id=$({ echo '#!/usr/bin/env bash'; cat; } | sbatch "${flags[@]}" "$@") || return
    echo "${id%%;*}"
}

# The most tasks that this cluster allows in one array.
largest_array() {
    local config size=1001
    config=$(scontrol show config) || true
    [[ $config =~ MaxArraySize\ *=\ *([1-9][0-9]*) ]] && size=${BASH_REMATCH[1]}
    [[ $config =~ max_array_tasks=([1-9][0-9]*) ]] && ((BASH_REMATCH[1] < size)) && size=${BASH_REMATCH[1]}
    echo "$size"
}

# Submit the lines "NUMBER COMMAND" on stdin as the tasks of as few arrays as will do, and print their ids.
submit_tasks() {
    local size number command array indices=() branches=()
    size=$(largest_array)
    while read -r number command; do
        indices[number / size]+=,$((number % size))
        branches[number / size]+="$((number % size))) exec $command ;;"$'\n'
    done
    for array in "${!indices[@]}"; do
        # shellcheck disable=SC2016
        printf 'case $SLURM_ARRAY_TASK_ID in\n%sesac\n' "${branches[array]}" |
            submit --array="${indices[array]#,}" || return
    done
}

submit_parts() {
    local printed folder pending part arrays after=()
    printed=$("$python" -m distavg split --parts "$@")
    if ! [[ $printed =~ ^(.*\.parts)[[:space:]]?([0-9,]*)$ ]]; then
        printf '%s' "${printed:+$printed$'\n'}" # The output is already done, or this is the help.
        return
    fi
    folder=${BASH_REMATCH[1]} pending=${BASH_REMATCH[2]}
    if [[ -n $pending ]]; then
        arrays=$(for part in ${pending//,/ }; do
            printf '%d %q -m distavg part %q %d\n' "$part" "$python" "$folder" "$part"
        done | submit_tasks)
        after=(--dependency="afterok:${arrays//$'\n'/:}" --kill-on-invalid-dep=yes)
    fi
    printf 'exec %q -m distavg merge %q\n' "$python" "$folder" | submit ${after[@]+"${after[@]}"}
}

submit_jobs() {
    local tasks
    # Lines are split as a shell would split them, but nothing in them is expanded or run.
    tasks=$("$python" - "$1" "$python" <<'PYTHON'
import re, shlex, sys
# shlex's own comments would also start in the middle of a word.
before_comment = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?!\s#).)*""")
path, python = sys.argv[1:]
try:
    with open(path, encoding="utf-8-sig") as file:
        lines = [line.strip() for line in file if line.strip()[:1] not in ("", "#")]
    if not lines:
        raise ValueError("it has no lines of arguments")
    for index, line in enumerate(lines):
        arguments = shlex.split(before_comment.match(line)[0])
        print(index, shlex.join([python, "-m", "distavg", *arguments]))
except (OSError, ValueError) as error:
    sys.exit(f"submit.sh: {path}: {error}" + (f", in: {line}" if "line" in dir() else ""))
PYTHON
    )
    submit_tasks <<<"$tasks" | tail -n 1
}

while [[ $# -gt 0 ]]; do
    case $1 in
    --parts=* | --jobs=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --parts)
        [[ $# -ge 3 ]] || usage
        submit_parts "${@:2}"
        exit
        ;;
    --jobs)
        [[ $# -eq 2 ]] || usage
        submit_jobs "$2"
        exit
        ;;
    *)
        flags+=("$1")
        shift
        ;;
    esac
done
usage
