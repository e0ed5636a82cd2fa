"""Training loops that people write themselves. It comes last, so that any framework's names win."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework(
    "handwritten",
    precedence=99,
    sections=("model_state_dict", "model_state", "net", "network"),
    optimizers=("optimizer_state_dict", "optimizer_state", "optimizers"),
    envelope=(
        "args|config|cfg",
        ".*scheduler.*",
        "(.*_)?(grad|loss)?scalers?(_.*)?",
        "(.*_)?(rng|random_states?)(_.*)?",
    ),
    master_weights=(r".*\boptim\w*\..*\bmaster_(param|weight)s?\b.*",),
    piece_files=(r"(?<![a-z])rank[-_]?\d+",),
    steps=("step", "steps", "iteration", "iter", "num_updates"),
    scores=("metrics.*", "scores.*"),
    wrapper_state=("updates", "num_updates", "step", "decay"),
    content_hashes=(".*sha256", ".*checksum", "(model_)?hash"),
    side_files=(
        r".*\.(ya?ml|jsonl?|txt|lst|list|log|csv|tsv|md|png|jpg|wav|jpeg|gif|mp4|html|pdf|toml|py|sh|out|err|tmp|lock|crc|md5|sha\d*)",
        r"events\.out\..*",
    ),
    averages=(r"(avg|averaged?)([-_.]?(\d|last|best|top|model))*", r".*[-_.]avg([-_]?\d+)?"),
    optimizer_files=(
        r"(optim(izer)?|(lr_)?scheduler|scaler|sampler|dl|rng|random)(_states?(_dict)?)?(_\d+)?"
        r"\.(pt|pth|bin|pkl|safetensors)",
    ),
)
