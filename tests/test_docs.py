"""Every example in the docs runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Net, Spotter, example_files, examples, free_port, save

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The SLURM tests run the examples that need a cluster, and CI those that install or make something.
BLOCKS = [
    block
    for page in PAGES
    for block in examples(page, "sh")
    if not re.search(r"slurm/|^pip |^make ", block, re.M)
]


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.splitlines()[0][:50])
def test_commands(block, request):
    example_files(ROOT)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    if "s3://" in block:
        s3 = request.getfixturevalue("s3")
        for path in Path("run").iterdir():
            s3.put(path)
        block = block.replace("s3://bucket", s3.url)
        environment["FSSPEC_S3_ENDPOINT_URL"] = s3.server.url
    for line in block.splitlines():
        done = subprocess.run(["bash", "-c", line], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout or ">" in line
        if "--json" in line:
            assert json.loads(done.stdout).keys() & {"outputs", "candidates"}
        Path("averaged.pt").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name
)
def test_python(page):
    example_files(ROOT)
    save(Spotter().state_dict(), "spotter.pt")
    names = {
        "Net": Net,
        "Spotter": Spotter,
        "loader": [torch.arange(8)],
        "evaluate": lambda s: s["head.bias"].sum(),
        "score_file": os.path.getsize,
        "score_model": lambda model: model.head.bias.sum().item(),
    }
    names["model"] = Net()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for block in examples(page, "python"):
            exec(block, names)
    finally:
        torch.distributed.destroy_process_group()
    assert "distavg" in names


@pytest.mark.slow
def test_the_readmes_session_is_what_the_demos_run_gives(digits):
    """Its numbers depend on the processor."""

    def form(text):
        return [re.sub(r"[\d.]*\d( [kMG]B)?", "#", line).split() for line in text.splitlines()]

    digits["train"](Path("demo/run"))
    os.symlink(ROOT / "examples", "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for typed in "".join(examples(PAGES[0], "console")).split("$ ")[1:]:
        line, _, shown = typed.partition("\n")
        printed = subprocess.check_output(
            line, shell=True, env=environment, stderr=subprocess.STDOUT, text=True
        )
        assert form(printed) == form(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
