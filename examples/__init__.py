"""Plugins and scripts to copy from. They are no part of the installed package."""
