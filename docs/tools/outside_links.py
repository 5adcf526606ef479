"""A MkDocs hook that lets a page link to any file of the repository, as it can on a git host.

MkDocs knows only the files under `docs/`. So each file or folder outside it that a page links to becomes a page of the
site too, under `repository/`, and the link is pointed there. A link to something that does not exist is left as it is,
for MkDocs to report.
"""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

# The path in a relative link or an image, without its anchor. Code is matched first, so that it can be passed over.
_CODE_OR_PATH = re.compile(r'```.*?```|`[^`]*`|(?:(?<=\]\()|(?<=<img src="))(?P<path>[^\s:#)"]+)(?=[#)"])', re.DOTALL)

_origins: dict[str, Path] = {}  # for each page of the site, the file or folder that it shows


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for everything outside `docs/` that can be reached by links."""
    docs = Path(config.docs_dir).resolve()
    _origins.clear()
    waiting = list(files.documentation_pages())
    _origins.update({file.src_uri: docs / file.src_uri for file in waiting})
    while waiting:
        file = waiting.pop()
        for match in _CODE_OR_PATH.finditer(file.content_string):
            target = _target(match, file, docs)
            if target is None or target.is_relative_to(docs):
                continue
            uri = _uri(target, docs)
            if uri not in _origins:
                _origins[uri] = target
                text = _as_markdown(target, docs.parent)
                added = File.generated(config, uri, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
                files.append(added)
                waiting.append(added)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each relative link at its target's place in the site."""
    docs = Path(config.docs_dir).resolve()

    def relink(match: re.Match[str]) -> str:
        if match[0].startswith("`") and not match[0].startswith("```"):
            return match[0].replace(r"\|", "|")  # a git host needs that escape in a table, but MkDocs would show it
        target = _target(match, page.file, docs)
        if target is None:
            return match[0]
        return posixpath.relpath(_uri(target, docs), posixpath.dirname(page.file.src_uri) or ".")

    return _CODE_OR_PATH.sub(relink, markdown)


def _target(match: re.Match[str], file: File, docs: Path) -> Path | None:
    """Return what a link leads to, if that is a file or a folder of the repository."""
    if match["path"] is None:
        return None
    target = (_origins[file.src_uri].parent / match["path"]).resolve()
    if target.exists() and target.is_relative_to(docs.parent):
        return target
    return None


def _uri(target: Path, docs: Path) -> str:
    if target.is_relative_to(docs):
        return target.relative_to(docs).as_posix()
    # MkDocs would take a README for its folder's index, so every page gets an ending after the file's own.
    return f"repository/{target.relative_to(docs.parent).as_posix()}.md"


def _as_markdown(target: Path, root: Path) -> str:
    title = f"# `{target.relative_to(root).as_posix()}`\n\n"
    if target.is_dir():
        files = sorted(path for path in target.iterdir() if path.is_file())
        return title + "".join(f"- [`{path.name}`]({target.name}/{path.name})\n" for path in files)
    text = target.read_text(encoding="utf-8")
    if target.suffix == ".md":
        return text
    return f"{title}``````{target.suffix.lstrip('.') or 'text'}\n{text}\n``````\n"
