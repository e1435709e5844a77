"""Sphinx's settings for `make docs`."""

from megatron.installation import VERSION

project = "deepy"
release = VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton"]
myst_heading_anchors = 4
suppress_warnings = ["ref.python"]  # the builtin `type` has the name of a field of `Spec`

html_theme = "furo"
html_title = f"deepy {VERSION}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_show_sourcelink = False

default_role = "code"  # docstrings mark code as Markdown does
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_class_signature = "separated"
autodoc_default_options = {"members": True, "exclude-members": "__init__, __new__, model_config"}
