"""Puts the viewer in `page/` together as one HTML document that loads nothing: the live page, or a report."""

from __future__ import annotations

import base64
import hashlib
import json
import posixpath
import re
from functools import cache
from importlib.resources import files

_LIVE, _REPORT = "live/main.js", "report.js"
_LIBRARY = "uplot/uPlot.iife.min.js"  # uPlot 1.6.32, as npm has it
_STYLES = ("uplot/uPlot.min.css", "style.css")
# The viewer's modules use only these two forms.
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "([^"]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:const|class|function|async function) (\w+|\$))", re.MULTILINE)


@cache
def live_page() -> str:
    return _document(_LIVE, "connect-src 'self'", "")


def report_page(data: object) -> str:
    # With "<" escaped, no name can end the element.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return _document(_REPORT, "connect-src 'none'", f'<script id="report" type="application/json">{text}</script>\n')


def _document(entry: str, connections: str, data: str) -> str:
    modules: dict[str, str] = {}
    _collect(entry, modules)
    licence = f"/* uPlot\n{_read('uplot/LICENSE')}*/"
    script = "\n".join([licence, _read(_LIBRARY), "const modules = {};", *modules.values()])
    style = "\n".join(map(_read, _STYLES))
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:"
    head = f'<meta http-equiv="Content-Security-Policy" content="{policy}; {connections}">\n<style>{style}</style>\n'
    icon = f"data:image/svg+xml;base64,{base64.b64encode(_read('icon.svg').encode()).decode()}"
    page = _read("index.html").replace("icon.svg", icon)
    start, _, rest = page.partition("</head>")
    body, _, end = rest.partition("</body>")
    return f'{start}{head}</head>{body}{data}<script type="module">{script}</script>\n</body>{end}'


def _collect(name: str, modules: dict[str, str]) -> None:
    """Adds a module after those that it imports, as a block that leaves its exports in `modules`."""

    def imported(found: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), found[2]))
        if other not in modules:
            _collect(other, modules)
        return f'const {found[1]} = modules["{other}"];'

    source = _IMPORT.sub(imported, _read(name))
    modules[name] = f'{{\n{_EXPORT.sub("", source)}modules["{name}"] = {{ {", ".join(_EXPORT.findall(source))} }};\n}}'


def _read(name: str) -> str:
    return files("moescope.server").joinpath("page", *name.split("/")).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
