"""Settings for Sphinx: python -m sphinx -W docs docs/_build"""

import re

from layerwise import __version__
from layerwise.options.help import HEADING

project = "layerwise"
release = __version__
extensions = ["sphinx.ext.autodoc"]
autoclass_content = "both"
exclude_patterns = ["_build"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_show_copyright = False
html_theme_options = {"page_width": "1100px", "description": "Wide networks on small cards"}


def link_to_options(app, what, name, documented, options, lines):
    """The manual lists the options once, on their own page."""
    starts = [number for number, line in enumerate(lines) if line.startswith(HEADING)]
    if starts:
        lines[starts[0] :] = ["See :doc:`options` for the keywords.", ""]


def shorten_signature(app, what, name, documented, options, signature, result):
    """Leave the options out of signatures too."""
    options = r"(\*, )?(batch_size|learning_rate)=.*(?=\*\*options)"
    return signature and (re.sub(options, "", signature), result)


def setup(app):
    app.connect("autodoc-process-signature", shorten_signature)
    app.connect("autodoc-process-docstring", link_to_options)
