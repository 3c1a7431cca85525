"""The manual as a site. `make docs` builds it."""

from evofit import __version__

project = "evofit"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
smartquotes = False  # quoted text is often a Python string

myst_heading_anchors = 3  # so that links to sections work as they do on GitHub
default_role = "literal"  # backticks in a docstring mean code, as in Markdown

autodoc_member_order = "alphabetical"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # or `score_` would lose its underscore
napoleon_use_param = False  # it would repeat a description for each name that shares it
toc_object_entries_show_parents = "hide"

# Methods that only evofit's other packages call.
INTERNAL = {
    "from_data",
    "from_record",
    "from_records",
    "make_outcome",
    "queue_starting_points",
    "records",
    "restore_trials",
    "get_settings",
    "to_record",
}


def is_public(name, member):
    """Whether the reference shows a class's member. What scikit-learn brings is in its own docs."""
    code = getattr(member, "fget", None) or getattr(member, "func", member)
    ours = str(getattr(code, "__module__", "")).startswith("evofit.")
    return ours and not name.startswith("_") and name not in INTERNAL


def setup(app):
    app.connect(
        "autodoc-skip-member", lambda _, kind, name, member, *__: not is_public(name, member)
    )
