"""Settings for Sphinx: python -m sphinx -W docs docs/_build"""

from layerwise import __version__

project = "layerwise"
release = __version__
extensions = ["sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_show_copyright = False
html_theme_options = {"page_width": "1100px", "description": "Wide networks on small cards"}
