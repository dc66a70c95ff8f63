"""A MkDocs hook that lays the site out like the repository, so that the same links work in both."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\]\(([^)#]+)")


def on_files(files, config):
    """The theme's files, the pages, and each file of the repository that a page links to."""
    site = Files([file for file in files if file.src_dir != config.docs_dir])

    def add(path, inclusion):
        file = File(path, str(ROOT), config.site_dir, use_directory_urls=False, inclusion=inclusion)
        site.append(file)
        return file

    in_docs = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    added = [add(path, InclusionLevel.INCLUDED) for path in ("README.md", "CHANGELOG.md", *in_docs)]
    while added:
        for path in linked_files(added.pop()):
            if path not in site.src_uris:
                added.append(add(path, InclusionLevel.NOT_IN_NAV))
    return site


def linked_files(file):
    links = LINK.findall(file.content_string) if file.is_documentation_page() else []
    paths = (posixpath.normpath(posixpath.join(file.src_uri, "..", link)) for link in links)
    return [path for path in paths if not path.startswith(("..", "/")) and (ROOT / path).is_file()]
