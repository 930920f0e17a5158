"""Groupwise registration: template construction and multi-atlas label fusion."""
