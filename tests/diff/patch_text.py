"""Patches, from the text of a file before and after."""

import difflib


def patch_between(old, new, source, target=None):
    """With one name, it has git's prefixes."""
    names = (source, target) if target else (f"a/{source}", f"b/{source}")
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), *names))
