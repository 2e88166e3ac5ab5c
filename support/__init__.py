"""Conveniences that are built on the four top-level modules. Nothing here is from either paper."""

from support import released as released  # it makes earlier releases' import paths work
