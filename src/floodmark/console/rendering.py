"""Fills the templates. It is imported and run on the console's own thread, for the first page.

Every string that a template prints is escaped, and has its unseen characters made visible.
"""

from collections.abc import Mapping
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from floodmark.admin.wording import counted, duration
from floodmark.console import text
from floodmark.console.pages.request import link


def _finalize(value: object) -> object:
    return (
        text.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("floodmark.console"),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "marked": text.marked,
    "clipped": text.clipped,
    "counted": counted,
    "duration": duration,
    "number": text.number,
    "size": text.size,
    "moment": text.moment,
}
_TEMPLATES.globals |= {
    "link": link,
    "topic_path": lambda name: f"/topics/{quote(name, safe='')}",
}


def render(template: str, content: Mapping[str, object]) -> bytes:
    return _TEMPLATES.get_template(f"{template}.html.j2").render(content).encode(errors="replace")
