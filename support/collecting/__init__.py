"""`data.py collect`: from addresses to pages to records."""
