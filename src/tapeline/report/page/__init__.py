"""One HTML file with its own code and data. The code is in `js/`, and starts at `main.js`."""

import base64
import functools
import hashlib
import html
import re
from importlib import resources

from tapeline.render.text import printable

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|const|class) (\w+))", re.MULTILINE)
_STYLES = ("theme", "frame", "widgets", "views", "widths")  # later ones override
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · tapeline</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<p class="empty">Opening the report. It needs JavaScript, and a browser from 2024 or later.</p>
{data}
<script type="module">{script}</script>
</body>
</html>
"""


def page(title: str, *packs: str) -> str:
    """Each pack is a `packed` dict. The page's code sees them joined."""
    style, script = "".join(_asset("css", f"{name}.css") for name in _STYLES), _linked()
    # Only this code runs, it reaches nothing, and it cannot turn a string into markup.
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    data = "\n".join(f'<script type="text/plain">{pack}</script>' for pack in packs)
    title = html.escape(printable(title))
    return _PAGE.format(policy=policy, title=title, style=style, data=data, script=script)


def framed(document: str) -> str:
    """For a notebook. The sandbox keeps the page and the notebook out of each other's reach."""
    return (
        '<iframe title="tapeline report" sandbox="allow-scripts" '
        'style="width:100%;height:720px;border:1px solid #8884;border-radius:8px;resize:vertical" '
        f'srcdoc="{html.escape(document)}"></iframe>'
    )


def _asset(*path: str) -> str:
    return resources.files(__name__).joinpath(*path).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@functools.cache
def _linked() -> str:
    """The modules as one script, each in a scope of its own, after those that it imports."""
    scopes: dict[str, str] = {}

    def link(name: str) -> None:
        source = _asset("js", f"{name}.js")
        for _, imported in _IMPORT.findall(source):
            if imported not in scopes:
                link(imported)
        exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r"const \1 = $\2;", source))
        scopes[name] = f"const ${name} = (() => {{\n{body}return {{ {exports} }};\n}})();\n"

    link("main")
    return "\n" + "".join(scopes.values())
