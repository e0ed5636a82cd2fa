"""Lay an output out as the reference's members. What a loader looks for comes last, as a store needs."""

import json
import posixpath
from typing import Any

from distavg import frameworks
from distavg.errors import listing
from distavg.formats import base
from distavg.formats.contents import Contents
from distavg.formats.layout import FileLayout, Layout, RecordText
from distavg.formats.members.form import WEIGHT_FILE, WEIGHT_FORMATS, MembersForm
from distavg.formats.members.models import add_model
from distavg.formats.members.shards import check_optimizer_ranks
from distavg.formats.members.sorting import OTHER_WEIGHTS
from distavg.report import EntrySummary
from distavg.storage import File, paths


def lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    form = contents.form
    assert isinstance(form, MembersForm)
    hidden_weights = [name for name, file in form.side_files.items() if _hides_weights(name, file, form)]
    copied = {name: file for name, file in form.side_files.items() if name not in hidden_weights}
    if contents.keep_optimizer or form.needs_every_member:
        check_optimizer_ranks(form)
        copied |= form.optimizer_files
    if contents.only is None:
        root, models = "", [(component, contents.trees[name]) for name, component in form.components.items()]
    else:
        component = form.component_of(contents.only)
        root, models = component.folder, [(component, contents.tree)]
        copied = _belonging_to(root, copied, form)

    layout = Layout({name: _side_file(name, file, form, contents.dtype) for name, file in copied.items()})
    entry_files: dict[str, FileLayout] = {}
    for component, tree in models:
        entry_files |= add_model(layout, component, tree, contents)
    layout.files = {
        name[len(root) :].lstrip("/"): items for name, items in (layout.files | entry_files).items()
    }
    left_out = form.left_out | dict.fromkeys(hidden_weights, OTHER_WEIGHTS)
    if left_out:
        names = listing((f"{name} ({reason})" for name, reason in left_out.items()), 20)
        layout.notices.append(f"Neither averaged nor copied from {form.path}: {names}.")
    layout.notices += filter(
        None, (hint(layout.files, paths.name(path)) for hint in frameworks.LOADING_HINTS)
    )
    shards = (name for component, _ in models if component.joined for name in component.joined.files)
    layout.members = form.account_for(copied, left_out)
    layout.members += [
        EntrySummary(name, "left out", 0, 0, "for resuming") for name in shards if name not in layout.files
    ]
    return layout


def _hides_weights(name: str, file: File, form: MembersForm) -> bool:
    """Whether it is a weight file under a name that none has. The others were read, and hold no model."""
    base_name = posixpath.basename(name)
    if form.needs_every_member or name.endswith(".json") or WEIGHT_FILE.fullmatch(base_name):
        return False
    return base.detect_file(file, WEIGHT_FORMATS) is not None


def _belonging_to(root: str, files: dict[str, File], form: MembersForm) -> dict[str, File]:
    """The files under one component's folder, but for those of other components inside it."""
    others = {component.folder for component in form.components.values()} - {root}
    prefix = f"{root}/" if root else ""
    return {
        name: file
        for name, file in files.items()
        if name.startswith(prefix) and posixpath.dirname(name) not in others
    }


def _side_file(name: str, file: File, form: MembersForm, dtype: str | None) -> FileLayout:
    config = form.configs.get(name)
    wanted = form.rewritten.get(name, config)
    wanted = _with_dtype(wanted, dtype) if dtype else wanted
    return [file] if wanted is config or wanted == config else [json.dumps(wanted, indent=2).encode() + b"\n"]


def _with_dtype(config: Any, dtype: str) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in frameworks.DTYPE_SETTINGS and value else _with_dtype(value, dtype)
        for key, value in config.items()
    }
