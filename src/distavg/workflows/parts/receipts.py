"""A receipt as a part leaves it for the merge: JSON, of its plan's version."""

import base64
from dataclasses import asdict
from typing import Any

from distavg.by_tensors import Receipt
from distavg.engine.checksums import Extent, Seen
from distavg.engine.sample import Likeness
from distavg.engine.stream import Findings
from distavg.planning import record
from distavg.report import Rank
from distavg.sinks.ranges import Filled, Proof, Seam, Written
from distavg.storage import File


def encode(receipt: Receipt, plan: str, part: int) -> dict[str, Any]:
    """`plan` is the plan's digest."""
    account, partly_seen, likeness, differing = receipt.findings
    fields = {
        "plan": plan,
        "part": part,
        "account": asdict(account),
        "extents": [[*_on_storage(extent), seen] for extent, seen in partly_seen.items()],
        "likeness": [likeness.reference, list(likeness.correlations.items())],
        "differing": differing,
        "written": [
            written._asdict()
            | {
                "seams": [
                    [name, offset, base64.b64encode(data).decode()] for name, offset, data in written.seams
                ]
            }
            for written in receipt.written
        ],
    }
    return fields | {"digest": record.digest(fields)}


def _on_storage(extent: Extent) -> list[Any]:
    file, inside = extent.file.on_storage, extent.file.inside
    return [
        file.path,
        file.size,
        file.version,
        extent.start + (inside.start if inside else 0),
        extent.size,
        extent.crc,
    ]


def decode(fields: dict[str, Any], plan: str, part: int) -> Receipt | None:
    """None, unless it is whole and of that very part."""
    signed = {key: value for key, value in fields.items() if key != "digest"}
    if (fields.get("plan"), fields.get("part"), fields.get("digest")) != (plan, part, record.digest(signed)):
        return None
    partly_seen = {
        Extent(File(path, file_size, version, 0), start, size, crc): [Seen(*run) for run in seen]
        for path, file_size, version, start, size, crc, seen in fields["extents"]
    }
    reference, correlations = fields["likeness"]
    findings = Findings(
        Rank(**fields["account"]), partly_seen, Likeness(reference, dict(correlations)), fields["differing"]
    )
    return Receipt(findings, list(map(_written, fields["written"])))


def _written(fields: dict[str, Any]) -> Written:
    return Written(
        size=fields["size"],
        filled=[Filled(*filled) for filled in fields["filled"]],
        seams=[Seam(name, offset, base64.b64decode(data)) for name, offset, data in fields["seams"]],
        deferred=[(name, offset) for name, offset in fields["deferred"]],
        proofs=[Proof(*proof) for proof in fields["proofs"]],
    )
