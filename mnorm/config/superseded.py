"""Lets the command that started a run continue it, even if its preset has had a better recipe since."""

from pathlib import Path

from mnorm.config.parser import ParsedConfig, parse
from mnorm.config.presets import earlier_releases
from mnorm.config.settings import Config
from mnorm.errors import ConfigError


def release_of(saved: Config, source: Path, parsed: ParsedConfig) -> Path | None:
    """The earlier release whose presets bring the request nearest to a stored run, or None if today's do."""
    requests = {release: parsed.request.with_presets_of(release) for release in earlier_releases()}
    requests = {release: request for release, request in requests.items() if request.layers != parsed.request.layers}
    if not requests:
        return None
    saved = parsed.with_defaults(saved, source)
    nearest, fewest = None, len(parsed.config.changes_from(saved))
    for release, request in requests.items():
        try:
            changes = len(parse(request).config.changes_from(saved))
        except ConfigError:  # these flags cannot have started a run with that recipe
            continue
        if changes < fewest:
            nearest, fewest = release, changes
    return nearest
