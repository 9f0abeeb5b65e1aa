"""What a header suggests. It only breaks a tie between columns whose contents could have a role."""

import re

# As `plain` spells them.
USUAL = {
    "file": r"(file|image|img|photo|picture)s?(file)?(name|path|id)?|path|name|id",
    "label": r"(class|label|category|target|diagnosis|species)(e?s|name|label|id)?",
    "group": r"(group|patient|subject|participant|person|case|lesion|video)(id|name|no|number)?",
    "split": r"(data)?(split|partition)",
    "checked": r"(is|label)?(checked|verified|reviewed|confirmed)",
}
SUGGESTED = "suggested_label"  # what `hatchrun pick` writes beside the empty labels
TWO_MEANINGS = {"group", "subject", "case", "lesion"}  # each may be an individual, or a kind


def plain(header: str) -> str:
    """Without case, punctuation, or the " (2)" that tells a repeated header from the first."""
    return re.sub(r" \(\d+\)$|[\W_]", "", header.casefold())


def suggests(header: str, role: str) -> bool:
    return bool(re.fullmatch(USUAL[role], plain(header)))


def find_header(name: str, headers: list[str]) -> str | None:
    """The header that the user means by `name`."""
    alike = (header for header in headers if plain(header) == plain(name) != "")
    return name if name in headers else next(alike, None)
