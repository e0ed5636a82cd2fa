#!/usr/bin/env bash
# Submit averages as job arrays, and print the id of the last job submitted.
#
#   slurm/submit.sh [sbatch flags] --parts K [distavg arguments]   one average: K parts, and then a merge
#   slurm/submit.sh [sbatch flags] --jobs FILE                     an average for each line of arguments
#
# DISTAVG_PYTHON names the interpreter. SLURM's own SBATCH_* variables apply as usual.
set -euo pipefail

python=${DISTAVG_PYTHON:-python3}
flags=(--parsable --job-name=distavg --cpus-per-task=4 --open-mode=append)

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

submit_parts() {
    local printed folder pending array after=()
    printed=$("$python" -m distavg split --parts "$@")
    if ! [[ $printed =~ ^(.*\.parts)[[:space:]]?([0-9,]*)$ ]]; then
        printf '%s' "${printed:+$printed$'\n'}" # The output is already done, or this is the help.
        return
    fi
    folder=${BASH_REMATCH[1]} pending=${BASH_REMATCH[2]}
    if [[ -n $pending ]]; then
        # shellcheck disable=SC2016
        array=$(printf 'exec %q -m distavg part %q "$SLURM_ARRAY_TASK_ID"\n' "$python" "$folder" |
            submit --array="$pending")
        after=(--dependency="afterok:$array" --kill-on-invalid-dep=yes)
    fi
    printf 'exec %q -m distavg merge %q\n' "$python" "$folder" | submit ${after[@]+"${after[@]}"}
}

submit_jobs() {
    local branches
    # Lines are split as a shell would split them, but nothing in them is expanded or run.
    branches=$("$python" - "$1" "$python" <<'PYTHON'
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
        print(f"{index}) exec {shlex.join([python, '-m', 'distavg', *arguments])} ;;")
except (OSError, ValueError) as error:
    sys.exit(f"submit.sh: {path}: {error}" + (f", in: {line}" if "line" in dir() else ""))
PYTHON
    )
    # shellcheck disable=SC2016
    printf 'case $SLURM_ARRAY_TASK_ID in\n%s\nesac\n' "$branches" |
        submit --array="0-$(($(wc -l <<<"$branches") - 1))"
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
