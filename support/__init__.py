"""Extras, each imported only by the function that needs it. Nothing here is from either paper."""
