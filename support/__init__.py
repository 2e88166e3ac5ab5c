"""Plumbing for the four top-level modules. No equation from either paper lives here."""

from support import released as released  # it makes earlier releases' import paths work
