"""An average that is not the last: a part's, or a watch's state. It is an input of the next sum."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distavg.formats import registry
from distavg.formats.checkpoint import Form
from distavg.formats.contents import Contents
from distavg.formats.layout import Layout, RecordText
from distavg.options import Options

# What only shapes the final output, which the last sum makes.
WITHOUT_FORM: Options = {"base": None, "dtype": None, "like": None, "factors": True}


def lay_out(
    path: str, contents: Contents, dtype: str, record: dict[str, Any], rename: Callable[[str], str] = str
) -> Layout:
    """One torch file with the sections alone, as saved, in the dtype of the sum."""
    tree = dict(contents.wrapped.get("", {}))
    for name in filter(None, contents.wrapped):
        tree[rename(name)] = contents.wrapped[name]
    slots = {
        tensor: slot.cast("float64" if slot.dtype == "float64" else dtype)
        for tensor, slot in contents.slots.items()
    }
    form = Form(contents.form.path, registry.PLAIN_FORMAT)
    sums = replace(contents, form=form, tree=tree, slots=slots, keep_optimizer=False)
    return registry.lay_out(path, sums, RecordText(record, is_final=True))
