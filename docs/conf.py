"""Sphinx's settings. The sources are the whole repository, so links work on the site as in git."""

project = html_title = "lastbit"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_enable_extensions = ["html_image"]
myst_heading_anchors = 3

default_role = "code"  # docstrings write `x`, as Markdown does
add_module_names = False
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
