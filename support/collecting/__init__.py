"""`data.py collect`: from addresses to pages to records."""

from support.collecting.pages import as_text, collect  # noqa: F401
