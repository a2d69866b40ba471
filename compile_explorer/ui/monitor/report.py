"""A watched program as one page that needs no other file."""

from collections.abc import Mapping, Sequence

from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.ranks import Ranks
from compile_explorer.present.markup import page
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.monitor import words

_MOST_REWRITES = 5


def save_report(
    path: FilePath,
    title: str,
    own: Mapping[Ranks, Digest],
    functions: Sequence[RegionStatus],
    remarks: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Several ranks may write the same file. Each writes again if another has published since it looked."""
    written = None
    for _ in range(_MOST_REWRITES):
        models = [ranks.gather(digest) for ranks, digest in own.items()]
        if models == written or (written and any(ranks.is_cut_off for ranks in own)):
            return
        html = page(title, "What the program did", [*remarks, *words.run_document(models, functions)])
        save(path, html, Kind.RUN_REPORT, overwrite)
        written = models
