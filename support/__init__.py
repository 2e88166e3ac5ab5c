"""Plumbing for the four top-level modules. No equation from either paper lives here."""
